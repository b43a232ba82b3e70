"""The manual says nothing that the product contradicts."""

import re
import shlex
from pathlib import Path

import pytest

from pdcore.settings import load
from pdgate.cli import COMMANDS
from tests.docs import configuration, reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_configuration_page_is_current():
    assert configuration.PAGE.read_text() == configuration.render(), "run `make docs`"


async def test_the_reference_page_is_current(cluster):
    assert reference.PAGE.read_text() == await reference.render(cluster), "run `make docs`"


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_commands_shown_parse_and_the_make_targets_exist(page):
    text = page.read_text()
    code = "\n".join(re.findall(r"^```\w*\n(.*?)^```", text, re.M | re.S)).replace("\\\n", " ")
    for name, rest in re.findall(r"^(?:\$ |\.venv/bin/)?pdgate (\w+)( .*)?$", code, re.M):
        words = shlex.split(re.split(r" [&|>]", rest)[0], comments=True)
        load(COMMANDS[name].settings_model(), name, words, {})
    shown = "\n".join([code, *re.findall(r"`make [^`]*`", text)])
    makefiles = [ROOT / "Makefile", *ROOT.glob("[bt]*/**/targets.mk")]
    phony = re.findall(r"^\.PHONY:(.*)", "\n".join(map(Path.read_text, makefiles)), re.M)
    targets = re.findall(r"(?:^|`)make ([a-z][\w-]*)", shown, re.M)
    assert set(targets) <= set(" ".join(phony).split())
