"""The manual is true: each page's ```python blocks run as the cells of a new notebook, and its links lead somewhere.

A fragment that is not meant to run is marked ```py.
"""

import re

import nbformat
import pytest

from tests.notebook.kernel import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
INTERNALS = {f"internals/{path.name}": path for path in sorted(ROOT.glob("docs/internals/*.md"))}
ARCHITECTURE = PAGES["architecture.md"]
NOTEBOOKS = {path.name: path for path in sorted(ROOT.glob("examples/**/*.ipynb")) if "checkpoint" not in path.name}


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(), re.M | re.S)


def prose(path):
    if path.suffix == ".ipynb":
        return "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    return [link.partition("#")[::2] for link in re.findall(r"\]\(([\w./#-]+)\)", prose(path))]


@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if examples(path)])
def test_the_examples_run(shared_kernel, page, tmp_path):
    shared_kernel.ok(f"%reset -f\n__import__('jitnb').reset()\n%pushd {tmp_path}")
    try:
        for cell in examples(PAGES[page]):
            shared_kernel.ok(cell)
    finally:
        shared_kernel.ok("%popd")


@pytest.mark.parametrize("page", [*PAGES, *INTERNALS, *NOTEBOOKS])
def test_the_links_lead_somewhere(page):
    path = (PAGES | INTERNALS | NOTEBOOKS)[page]
    for file, anchor in links(path):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {file for file, _ in links(PAGES["README.md"])} >= {f"docs/{name}" for name in PAGES if name != "README.md"}


def test_the_architecture_leads_to_every_page_on_internals():
    assert {file for file, _ in links(ARCHITECTURE)} >= set(INTERNALS)


def test_the_reading_path_is_short_and_names_what_its_files_hold():
    section = re.search(r"^## Reading path\n(.*?)^## ", prose(ARCHITECTURE), re.M | re.S)[1]
    steps = re.findall(r"^\d+\. \[.*?\]\((.*?)\)(.*(?:\n +.*)*)", section, re.M)
    sources = [(ARCHITECTURE.parent / file).read_text() for file, _ in steps]
    assert 0 < len(steps) <= 15
    assert sum(len(source.splitlines()) for source in sources) < 4_000
    for source, (file, advice) in zip(sources, steps):
        for name in set(re.findall(r"`(\w+)`", advice)) - {"f", "x", "exp"}:  # those are the example's own
            assert re.search(rf"\b(def|class) {name}\b", source), f"{file} does not define {name}"
