"""Links into and within the manual lead to files and headings that exist."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MANUAL = sorted(ROOT.glob("docs/*.md"))
SOURCES = ["crates", "deploy", "examples", "proto", "python", "scripts", "tests"]


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> list[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def leads_somewhere(link: str, source: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


def test_links_between_pages_work() -> None:
    links = [
        (page, link)
        for page in [*ROOT.glob("*.md"), *MANUAL, *ROOT.glob("examples/*/*.md")]
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    ]
    assert links
    assert [(page, link) for page, link in links if not leads_somewhere(link, page)] == []


def test_pages_that_the_code_names_exist() -> None:
    command = ["grep", "-rIohE", r"docs/[a-z-]+\.md(#[a-z0-9-]+)?", *SOURCES]
    named = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert [link for link in named if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page() -> None:
    contents = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in contents] == []
