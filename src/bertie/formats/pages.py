"""Web pages, as the text that a reader would see."""

from bertie.formats.decoding import InputFile

PAGE_SUFFIXES = (".html", ".htm", ".xhtml")
ASSET_SUFFIXES = (".css", ".js", ".svg", ".map")  # which a saved page has beside it
_UNSEEN = (
    ".//template | .//noscript"
    " | .//*[@hidden or contains(translate(@style, ' ', ''), 'display:none')]"
)
_WITHIN_WORDS = ("b", "i", "u", "em", "strong", "mark", "wbr")


def visible_text(file: InputFile) -> str:
    """A file's text: for a web page, without its tags, styles and scripts."""
    starts = ("<!doctype html", "<html")
    if file.suffix not in PAGE_SUFFIXES and not file.head.lstrip().lower().startswith(starts):
        return file.text()
    import html_text
    from lxml.etree import strip_tags

    page = html_text.parse_html(file.text())
    for element in page.xpath(_UNSEEN):
        element.drop_tree()
    strip_tags(page, *_WITHIN_WORDS)  # or the library would put a space there
    return html_text.extract_text(page)
