"""The manual agrees with the source."""

import re
import tarfile

import pytest

from tests.docs.pages import PAGES
from tests.support.ranks import ROOT, on_ranks


def test_the_generated_parts_are_up_to_date():
    def stale():
        from scripts.generate_docs import updated_pages

        return [page.name for page, text in updated_pages().items() if page.read_text() != text]

    assert on_ranks(stale) == [[]], "Run `make docs`."


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_every_link_and_every_named_file_exists(name):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[name]):
        path, _, anchor = link.partition("#")
        target = (ROOT / name).parent / path if path else ROOT / name
        assert target.exists() and (not anchor or anchor in anchors(target)), link
        if name.startswith("docs/"):
            assert target.resolve().is_relative_to(ROOT.resolve() / "docs"), f"The site would lack {link}"
    for path in re.findall(r"[` ](?!bundle/)([a-z_]+/[a-z_0-9/]+\.py)\b", PAGES[name]):  # that one is built
        assert (ROOT / path).exists() or (ROOT / "megatron_ext" / path).exists(), path


def test_the_site_and_the_index_lead_to_every_page():
    pages = sorted(name.removeprefix("docs/") for name in PAGES if name.startswith("docs/"))
    assert sorted(re.findall(r"(\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)) == pages
    assert sorted(["README.md", *re.findall(r"\]\((\S+\.md)\)", PAGES["docs/README.md"])]) == pages


def test_every_page_that_a_message_or_a_comment_names_exists():
    folders = "megatron_ext", "benchmarks", "docker", "examples", "scripts", "tests", "tools"
    files = [path for name in folders for kind in ("*.py", "*.sh") for path in (ROOT / name).rglob(kind)]
    files += [*ROOT.glob("*.py"), ROOT / "Makefile", ROOT / "Dockerfile"]
    named = {(page, path) for path in files for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named and [(page, path) for page, path in named if page not in PAGES] == []


def test_the_troubleshooting_page_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "megatron_ext").rglob("*.py"))
    with tarfile.open(ROOT / "tests/released/6e6fa9d.tar.xz") as released:  # an export keeps its own code
        source += "".join(released.extractfile(x).read().decode() for x in released if x.name.endswith(".py"))
    symptoms = "".join(re.findall(r"^\| (`.*?) \|", PAGES["docs/how-to/troubleshooting.md"], re.MULTILINE))
    quoted = re.findall("`(.*?)`", symptoms)
    # The parts that are filled in when a message is made.
    pieces = (
        re.split(r"\.\.\.|value-exclude-self|--attention-dropout .*|megatron-core .*|^the ", x)
        for x in quoted
    )
    assert len(quoted) > 10 and [part for parts in pieces for part in parts if part not in source] == []
