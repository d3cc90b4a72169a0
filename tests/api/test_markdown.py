"""A peer's Markdown, as a notebook is given it."""

from html.parser import HTMLParser

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cotal_sync._notebook.markdown import render

HARMLESS = {"p", "br", "em", "strong", "s", "a", "code", "pre", "ul", "ol", "li", "blockquote"}
HARMLESS |= {"hr", "table", "thead", "tbody", "tr", "th", "td", *(f"h{n}" for n in range(1, 7))}
PIECES = [
    *"[]()<>!`*\"'\\|&\n ",
    *("```", "|-|\n", "javascript:x", "data:text/html,x", "//host/x", "https://host/x", "files/x"),
    *("<script>", "<img src=x>", " onclick=x", "&#x202e;", "&#106;avascript:x", "\x1b", "[a]: "),
]


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_code_tables_and_links_are_rendered():
    page = render("**b** [x](https://host/)\n\n```py\na < b\n```\n\n| n |\n|--:|\n| 1 |")
    elements = dict(Elements(page).found)
    assert elements.keys() >= {"strong", "pre", "table"} and ">a &lt; b\n</pre>" in page
    assert elements["a"]["href"] == "https://host/"
    assert elements["td"]["style"].endswith("text-align:right")


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
@example("![x](https://host/pixel.png) [a](javascript:x) <javascript:x> [b](files/x) &#x202e;")
@example('```"><script>\n</pre><script>\n```\n<style>x</style> [a](https://h "\\" onclick=x")')
def test_no_text_can_run_a_script_or_load_anything(text):
    page = render(text)
    assert "\u202e" not in page and "\x1b" not in page
    for tag, attributes in Elements(page).found:
        assert tag in HARMLESS
        assert attributes.keys() <= {"style", "href", "title", "target", "rel", "start"}
        assert attributes.get("href", "https://").startswith("https://")
        assert "url" not in attributes.get("style", "")


@pytest.mark.parametrize(
    "text",
    [
        f"[a]: https://host/{'x' * 20_000}\n\n{'[a]' * 5000}",
        "|a" * 2000 + "\n" + "|-" * 2000 + "\n" + "a\n" * 2000,
        "[" * 1_000_000,
    ],
    ids=["references", "table", "long"],
)
def test_a_small_text_cannot_make_a_huge_page(text):
    assert len(text) <= len(render(text)) < 2 * len(text)
