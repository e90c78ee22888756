"""Web pages, and cells of HTML, as the text that a reader would see."""

import re

PAGE_SUFFIXES = (".html", ".htm", ".xhtml")
ASSET_SUFFIXES = (".css", ".js", ".svg", ".map")  # which a saved page has beside it
_UNSEEN = (
    ".//template | .//noscript"
    " | .//*[@hidden or contains(translate(@style, ' ', ''), 'display:none')]"
)
_WITHIN_WORDS = ("b", "i", "u", "em", "strong", "mark", "wbr")
_ELEMENT = "(?:html|body|div|p|span|font|a|b|i|u|em|strong|h[1-6]|ul|ol|li|table|td|blockquote)"
_STARTS_WITH_TAG = re.compile(rf"\s*<(?:!doctype|{_ELEMENT})(?:\s[^<>]*)?>", re.IGNORECASE)
_CLOSING_TAG = re.compile(rf"</{_ELEMENT}>", re.IGNORECASE)
_LINE_BREAK = re.compile(r"(?<=[^\s`'\"(])<br ?/?>", re.IGNORECASE)


def is_markup(text: str) -> bool:
    """Whether a text is written in HTML, and does not only speak of a tag."""
    if "<" not in text:
        return False
    closed = len(_CLOSING_TAG.findall(text))
    return closed > (0 if _STARTS_WITH_TAG.match(text) else 1) or bool(_LINE_BREAK.search(text))


def without_markup(text: str) -> str:
    return visible_text(text) if "<" in text and is_markup(text) else text


def visible_text(html: str) -> str:
    """The text without its tags, styles and scripts."""
    import html_text
    from lxml.etree import strip_tags

    page = html_text.parse_html(html)
    for element in page.xpath(_UNSEEN):
        element.drop_tree()
    strip_tags(page, *_WITHIN_WORDS)  # or the library would put a space there
    return html_text.extract_text(page)
