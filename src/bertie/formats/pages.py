"""Web pages, as the text that a reader would see."""

from bertie.formats.decoding import InputFile

PAGE_SUFFIXES = (".html", ".htm", ".xhtml")
ASSET_SUFFIXES = (".css", ".js", ".svg", ".map")  # which a saved page has beside it


def visible_text(file: InputFile) -> str:
    """A file's text: for a web page, without its tags, styles and scripts."""
    if file.suffix not in PAGE_SUFFIXES and not file.head.lstrip().lower().startswith(
        ("<!doctype html", "<html")
    ):
        return file.text()
    import inscriptis

    return inscriptis.get_text(file.text())
