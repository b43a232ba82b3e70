"""docs/api.md says what the code does."""

import ast
import re
from pathlib import Path

import pytest
from pydantic import AliasChoices

from workers.api import limits, schemas, template
from workers.node.app import leader_apps
from workers.node.leader import Leader
from workers.settings import WorkerSettings

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/api.md").read_text()


def rows(*headings):
    """The cells of each table row under these headings."""
    found = []
    for heading in headings:
        section = re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", PAGE, re.MULTILINE | re.DOTALL)[1]
        lines = [line for line in section.splitlines() if line.startswith("|")][2:]
        found += [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return found


def quoted(cell):
    return tuple(re.findall(r"`([^`]+)`", cell))


COMMON = "On every route", "Fields that a router sets"
OPENAI = *COMMON, "Sampling and stopping", "On both OpenAI routes"


@pytest.mark.parametrize(
    ("schema", "headings", "refused"),
    [
        (schemas.CompletionBody, [*OPENAI, "Completions"], ()),
        (schemas.ChatBody, [*OPENAI, "Chat"], ("echo", "input_ids")),
        (schemas.GenerateBody, [*COMMON, "Generate"], ()),
    ],
)
def test_every_field_is_listed_with_its_names_default_and_limits(schema, headings, refused):
    listed = {quoted(names): rest for names, *rest in rows(*headings)}
    for name, field in schema.model_fields.items():
        if name in refused:
            continue
        alias = field.validation_alias
        names = tuple(alias.choices) if isinstance(alias, AliasChoices) else (name,)
        default, meaning = listed.pop(names)
        if isinstance(field.default, bool | int | float):
            shown = str(field.default).lower().removesuffix(".0")
            assert default.removesuffix("\\*") == shown, name
        for rule in field.metadata:
            limit = getattr(rule, "le", None) or getattr(rule, "max_length", None)
            if limit and limit < 2**31:
                assert re.search(rf"\b{limit}\b", meaning), name
    assert not listed


def test_the_limits_are_listed():
    table = " ".join(limit for _, limit in rows("Limits"))
    bounds = {n: v for n, v in vars(limits).items() if type(v) is int and not n.startswith("_")}
    assert len(bounds) > 5
    for name, value in (bounds | {"MAX_LOOKUPS": template.MAX_LOOKUPS}).items():
        assert re.search(rf"\b{value:,}\b", table), name


def test_what_is_refused_is_listed():
    listed = {name for _, names in rows("Not supported") for name in quoted(names)}
    assert listed == schemas.UNSUPPORTED


def test_every_error_code_is_listed_with_its_status():
    listed = {(code, int(row[1])) for row in rows("Errors") for code in quoted(row[0])}
    sources = [path.read_text() for p in ("workers", "pdcore") for path in (ROOT / p).rglob("*.py")]
    raised = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "ApiError":
            status, code = (getattr(argument, "value", None) for argument in node.args[:2])
            if isinstance(status, int) and isinstance(code, str):
                raised.add((code, status))
    assert len(raised) > 15 and raised <= listed
    assert all(f'"{code}"' in "".join(sources) for code, _ in listed)


async def test_every_route_is_listed():
    def served(app):
        routes = (route for route in app.router.routes() if route.method != "HEAD")
        return {f"{route.method} {route.resource.canonical}" for route in routes}

    def listed(*headings):
        return {route for row in rows(*headings) for route in quoted(row[0])}

    main, bootstrap, _ = leader_apps(Leader(WorkerSettings(model_path="m")))
    assert served(main) == listed("HTTP reference", "Leader")
    assert served(bootstrap) == listed("A prefill's bootstrap port")
