"""Describes every command's flags. Run as a script, it prints those of the source on the path.

A line holds the command and the variable, and then the flag's spellings, how it is used, and its
choices if it has any:

    worker PDGATE_TP_SIZE: --tp-size --tp takes:value
"""

import typing

from pdcore.settings import choices_of, flag_name, flag_of, variable_name
from pdgate.cli import COMMANDS


def _uses(field):
    flag = flag_of(field)
    yield "takes:nothing" if field.annotation is bool else "takes:value"
    if typing.get_origin(field.annotation) in (list, tuple):
        yield "repeats"
    yield from (use for use in ("words", "grouped", "positional") if getattr(flag, use))
    if not field.is_required():
        yield "optional"


def describe():
    for command in COMMANDS:
        for name, field in COMMANDS[command].settings_model().model_fields.items():
            flag = flag_of(field)
            spellings = [] if flag.positional else [flag_name(name), *flag.aliases]
            choices = [f"choice:{choice}" for choice in choices_of(field)]
            facts = " ".join([*spellings, *_uses(field), *choices])
            yield f"{command} {variable_name(name)}: {facts}"


if __name__ == "__main__":
    print(*describe(), sep="\n")
