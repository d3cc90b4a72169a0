"""The examples of this manual and of the last release's run, links work, and api.md is current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import eventually
from tests.support.home import make_home

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
# The link that the examples of 0.2.0 told their reader to replace.
EXAMPLE_LINK = "cotal://127.0.0.1/main"
# These need more than an empty mesh, or show their output, and so have tests of their own.
TESTED_APART = ("own-agent.md", "real-mesh.md", "testing.md", "tutorial.md", "wsgi.md")
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
OLD_SECTIONS = (ROOT / "tests/data/examples-0.2.0.md").read_text().split("\n## ")[1:]
# Each manual's text, by the name of the page.
MANUALS = {
    "current": {page.name: page.read_text() for page in PAGES},
    "0.2.0": dict(section.split("\n", 1) for section in OLD_SECTIONS),
}
in_each_manual = pytest.mark.parametrize("release", MANUALS)


def blocks(text, language):
    """A page's ``python`` blocks are one program. test_doc_fragments.py runs each ``py`` one."""
    return [code for label, code in CODE_BLOCK.findall(text) if label == language]


def program_of(text):
    return "\n".join(blocks(text, "python"))


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def run(folder, program, *arguments, **variables):
    """Run a program that must succeed without complaint, and give what it printed."""
    script = folder / "page.py"
    script.write_text(program)
    done = subprocess.run(
        [sys.executable, *arguments, str(script)],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def programs():
    for release, manual in MANUALS.items():
        for name, text in manual.items():
            if name not in TESTED_APART and (program := program_of(text)):
                yield pytest.param(program, id=f"{release}-{name}")


@pytest.mark.parametrize("program", list(programs()))
def test_a_pages_examples_run_in_order_without_complaint(program, mesh, tmp_path):
    run(tmp_path, program.replace(EXAMPLE_LINK, mesh.link), COTAL_LINK=mesh.link)


@in_each_manual
def test_the_tutorial_prints_what_it_shows(release, tmp_path):
    text = MANUALS[release]["tutorial.md"]
    assert run(tmp_path, program_of(text)) == "".join(blocks(text, "text"))


@in_each_manual
def test_the_testing_pages_own_tests_pass(release, tmp_path):
    program = program_of(MANUALS[release]["testing.md"])
    assert f"{program.count('def test_')} passed" in run(tmp_path, program, "-m", "pytest")


@pytest.mark.mesh(auth=True)
@in_each_manual
def test_a_name_is_enough_to_ask_on_a_recorded_mesh(release, mesh, tmp_path, monkeypatch):
    home = make_home(tmp_path, monkeypatch)
    project = home.up(mesh)
    home.mint(mesh, "web")
    mesh.agent("reviewer")
    program = program_of(MANUALS[release]["real-mesh.md"])
    assert run(project, program) == "answer to: Say hello\n"


@in_each_manual
def test_the_web_apps_routes_answer(release, mesh, tmp_path, monkeypatch, cleanup):
    program = program_of(MANUALS[release]["wsgi.md"])
    assert run(tmp_path, program, COTAL_LINK=mesh.link) == "[0, 1, 4, 9]\n"

    mesh.peer("rita", "looks safe", role="reviewer")
    mesh.agent("claude", role="support")
    monkeypatch.setenv("COTAL_LINK", mesh.link)
    page = runpy.run_path(str(tmp_path / "page.py"))
    cleanup.callback(page["mesh"].stop)
    browser = page["app"].test_client()

    assert browser.get("/review?text=x").json == {"review": "looks safe"}
    answered = {"state": "done", "replies": ["on it", "answer to: Help"]}
    if release == "current":
        assert browser.get("/tickets/17").status_code == 404
    else:
        answered["confirmed"] = True
    assert browser.post("/tickets/17", data={"text": "Help"}).status_code == 202
    eventually(lambda: browser.get("/tickets/17").json == answered)


def anchors(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_fragments_compile_and_its_links_lead_somewhere(page):
    for fragment in blocks(page.read_text(), "py"):
        compile(fragment, page.name, "exec")
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_no_example_needs_a_broker_on_the_default_port():
    assert [name for name, text in MANUALS["current"].items() if EXAMPLE_LINK in text] == []


def test_no_table_has_been_wrapped_like_a_paragraph():
    for page in PAGES:
        for line in prose_of(page).splitlines():
            if "|---" in line:
                assert re.fullmatch(r"[ |:-]+", line), f"{page.name}: {line}"


def test_the_readme_lists_every_page():
    readme = README.read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_reference_is_what_the_docstrings_give():
    generator = runpy.run_path(str(DOCS / "generate_api.py"))
    current = (DOCS / "api.md").read_text() == generator["render"]()
    assert current, "run python docs/generate_api.py"
