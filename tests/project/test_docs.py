"""Each page's examples run as one script, and print what the page says."""

import re
import subprocess
import sys

import pytest
from manual import blocks
from servers import ROOT, need_java

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


# The pages on Kafka and PostgreSQL need servers, so they run with their tests.
RUNNABLE = [
    page
    for page in PAGES
    if blocks(page, "python") and page.name not in ("kafka.md", "postgres.md", "change-capture.md")
]


ON_CLUSTERS = {"clusters.md": [pytest.mark.servers], "federation.md": [pytest.mark.servers]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=ON_CLUSTERS.get(p.name, [])) for p in RUNNABLE]
)
def test_examples_print_what_they_show(page, scripts, monkeypatch):
    monkeypatch.delenv("ANABRANCH_COLUMNS", raising=False)  # explain() would say that it is set
    if page.name == "federation.md":
        need_java()
    assert scripts.run("\n".join(blocks(page, "python"))) == "".join(blocks(page, "text"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [h.lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_example_engine_passes_the_suite(tmp_path):
    source = "\n".join(blocks(ROOT / "docs" / "adding-an-engine.md", "python"))
    (tmp_path / "test_threads.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "test_threads.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.slow
def test_the_site_builds_with_search(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    index = (tmp_path / "search/search_index.json").read_text()
    assert "api.html" in index and "operating.html#skipping-a-record" in index
    listed = set(re.findall(r"\((\S+\.md)\)", (ROOT / "docs/index.md").read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")} - {"index.md"}
