"""Model folders: their config, weights and tokeniser, and finding them on the Hub."""
