from bertie.cli import main

main()
