"""The examples and the snippets in the manual run as they stand, and its links lead somewhere."""

import re
import runpy
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def program(page):
    """A page's snippets, each on the lines where it stands, so that a traceback points there."""
    text = ""
    for token in tokens(page):
        if token.type == "fence" and token.info == "python":
            text += "\n" * (token.map[0] + 1 - text.count("\n")) + token.content
    return text


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = (each.attrs.get("href") or each.attrs.get("src") for each in inline)
    return [each for each in targets if each and not each.startswith(("http:", "https:"))]


def anchors(page):
    """As GitHub names them."""
    titles = (title.content for at, title in pairwise(tokens(page)) if at.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


# test_gpu_docs.py runs that page's snippets, on a GPU or its stand-in.
RUNNABLE = [page for page in PAGES if program(page) and page.name != "gpu.md"]


def name(path):
    return path.name


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=name)
def test_example(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out or any(tmp_path.iterdir())


@pytest.mark.parametrize("page", RUNNABLE, ids=name)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = program(page)
    if "import nvmath" in text and not find_spec("nvmath"):
        pytest.skip("nvmath-python is installed on Linux only")
    exec(compile(text, page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= listed
