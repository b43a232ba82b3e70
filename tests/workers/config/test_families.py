"""The manual's table names exactly the families that are served, with their layouts."""

import re
from pathlib import Path

from workers.config import ALL_FAMILIES
from workers.config.families import ALIASES, LIBRARY_FAMILIES, WRAPPERS, Family

PAGE = Path(__file__).parents[3] / "docs/models.md"


def layouts_of(family):
    text = WRAPPERS.get(family, family)
    return "TP, PP" if LIBRARY_FAMILIES.get(ALIASES.get(text, text), Family()).splits else "PP"


def test_the_table_has_every_family_with_its_layouts():
    rows = re.findall(r"^\| \*\*(.*?) \| (.*?) \|", PAGE.read_text(), re.MULTILINE)
    listed = {(name, layouts) for cell, layouts in rows for name in re.findall(r"`(\w+)`", cell)}
    assert listed == {(family, layouts_of(family)) for family in ALL_FAMILIES}
