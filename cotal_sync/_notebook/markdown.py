"""A peer's Markdown as HTML that can run no script and load nothing.

Raw HTML stays text, an image becomes a link, and a link must be to the web or an email address.
Styles are inline, because Jupyter strips style sheets from a notebook that it does not trust. The
colours are translucent greys, which suit both light and dark themes.
"""

from __future__ import annotations

import html
from functools import lru_cache

from markdown_it import MarkdownIt

from cotal_sync._notebook.markup import CONTROLS

#: Longer text is shown as it is, since the parser takes half a second for this much at worst.
_MAX_CHARACTERS = 50_000
#: The parser pads short rows, so a small text can make a huge table. This bounds its cells.
_MAX_CELLS = 20_000

_SHADE = "background:rgba(128,128,128,.14)"
_BLOCK = "margin:.4em 0"
_CELL = "padding:.25em .7em;max-width:none;white-space:normal;text-align:left"
_STYLES = {
    "table": f"{_BLOCK};table-layout:auto;border-collapse:collapse;font-size:inherit",
    "th": _CELL,
    "td": _CELL,
    "blockquote": f"{_BLOCK};padding-left:.8em;border-left:3px solid rgba(128,128,128,.4)",
    **dict.fromkeys(("p", "ul", "ol", "hr"), _BLOCK),
    **{f"h{level}": "margin:.7em 0 .3em;font-size:1.1em;font-weight:600" for level in range(1, 7)},
}


class _Parser(MarkdownIt):
    """CommonMark with tables, less the rules that a peer could misuse."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"])
        # Each use of a reference repeats its URL, which lets a small text make a huge page.
        self.disable(["image", "reference"])
        for rule in ("fence", "code_block"):
            self.add_render_rule(rule, lambda _, tokens, at, *__: code_block(tokens[at].content))

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_PARSER = _Parser()


def code_block(text: str) -> str:
    style = f"{_BLOCK};{_SHADE};padding:.6em .8em;border-radius:4px;white-space:pre-wrap"
    return f'<pre style="{style}">{_printable(html.escape(text))}</pre>'


# A live display renders the same messages on each redraw.
@lru_cache(maxsize=512)
def _render(text: str) -> str:
    tokens = _PARSER.parse(text)
    for token in tokens:
        if token.nesting == 1 and token.tag in _STYLES:
            # A cell may have its column's alignment already, which must come last to win.
            token.attrSet("style", f"{_STYLES[token.tag]};{token.attrGet('style') or ''}")
        for link in (child for child in token.children or () if child.type == "link_open"):
            link.attrs |= {"title": link.attrs["href"], "target": "_blank", "rel": "noreferrer"}
    # Replace control characters last, since the parser makes them of entities such as &#x202e;.
    return _printable(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def render(text: str) -> str:
    if len(text) > _MAX_CHARACTERS:
        return code_block(text)
    lines = text.splitlines() or [""]
    if len(lines) * max(line.count("|") for line in lines) > _MAX_CELLS:
        return code_block(text)
    return _render(text)


def _printable(text: str) -> str:
    return CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))
