"""Every code block of the manual is run by some test, and every link leads somewhere."""

import ast
import re
from urllib.parse import unquote

import pytest

from tests.support.docs import FENCED, ROOT, blocks, find

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "functions/README.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md")),
]
CANNOT_RUN = {
    ("README.md", "flowchart"): "it is a diagram",
    ("docs/explanations/life-of-a-claim.md", "flowchart"): "it is a diagram",
    ("docs/explanations/life-of-a-claim.md", "stateDiagram"): "it is a diagram",
    ("docs/explanations/order.md", "sequenceDiagram"): "it is a diagram",
    ("README.md", "python3 -m venv"): "it downloads packages, and tests reach only loopback",
    (
        "docs/recipes/answer-an-alarm.md",
        "filter key",
    ): "the emulator's Logs Insights ignores such a filter",
    ("docs/protocol.md", "stateDiagram"): "it is a diagram, which a test holds to the machine",
}
TARGETS = re.findall(r"^([a-z]+):", (ROOT / "Makefile").read_text(), re.M)


@pytest.fixture(scope="module")
def taken():
    """(page, start) for each block that a test takes from the manual."""
    sources = [path.read_text() for path in (ROOT / "tests").rglob("*.py")]
    return {
        (node.args[0].value, node.args[1].value)
        for source in sources
        if "tests.support.docs" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("block", "write_block")
        if all(isinstance(each, ast.Constant) for each in node.args[:2])
    }


def only_make(text):
    """These install packages and run the tests, so a test can only check that each exists."""
    return all(re.match(rf"make ({'|'.join(TARGETS)})( |$)", line) for line in text.splitlines())


@pytest.mark.variations
@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_by_a_test_or_listed_with_a_reason(page, taken):
    covered = {find(page, start) for where, start in taken | set(CANNOT_RUN) if where == page}
    assert [each for each in blocks(page) if each not in covered and not only_make(each)] == []


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(path), re.M):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.append(slug)
        yield f"{slug}-{repeats}" if (repeats := found.count(slug) - 1) else slug


@pytest.mark.parametrize("page", PAGES)
def test_every_relative_link_resolves(page):
    def resolves(link):
        name, _, anchor = unquote(link).partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", prose(ROOT / page))
    assert [each for each in links if not resolves(each)] == []
