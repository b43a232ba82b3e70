"""Writes docs/configuration.md from the settings models: `make docs`."""

from pathlib import Path

from pdcore.settings import ServiceSettings, choices_of, default_of, flag_name, flag_of
from pdgate.cli import COMMANDS
from workers.settings import EngineSettings

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
HEAD = """\
# Configuration

<!-- Written by `make docs` from the settings models. Edit those, not this page. -->

Every flag can also be set as a variable: `--page-size` is `PDGATE_PAGE_SIZE`. A service also takes
its flags from a [config file](config-file.md). A flag wins over its variable, which wins over the
file. For a flag that can be repeated, separate the uses with commas:
`PDGATE_REGISTRY=a:8990,b:8990`. Give secrets in files or variables, since other users of a machine
can read a command line. The sglang-router flags that are accepted and ignored are in
[Moving from sglang-router](from-sglang-router.md).
"""
SHARED = {
    "Every service": (ServiceSettings, "Taken by `up`, `router`, `bootstrap` and `worker`."),
    "The engine": (EngineSettings, "Taken by `worker`, and by `up` for all of its workers."),
}


def _row(name, field):
    flag = flag_of(field)
    names = [flag.metavar or name.upper()] if flag.positional else [flag_name(name), *flag.aliases]
    text = field.description
    if choices := choices_of(field):
        text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    default = "required" if field.is_required() else default_of(field) and f"`{default_of(field)}`"
    return f"| {', '.join(f'`{each}`' for each in names)} | {default} | {text} |"


def _section(title, intro, rows):
    table = ["| Flag | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(["", f"## {title}", "", intro, "", *table, ""])


def _rows(model):
    return [_row(*item) for item in model.model_fields.items() if not flag_of(item[1]).hidden]


def render():
    sections = [_section(title, intro, _rows(model)) for title, (model, intro) in SHARED.items()]
    for name, command in COMMANDS.items():
        model = command.settings_model()
        shown = {
            row for base, _ in SHARED.values() if issubclass(model, base) for row in _rows(base)
        }
        own = [row for row in _rows(model) if row not in shown]
        sections.append(
            _section(f"pdgate {name}", " ".join(model.__doc__.split("\n\n")[0].split()), own)
        )
    return HEAD + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
