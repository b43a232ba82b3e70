"""The `pdgate` command: finds the subcommand, loads its settings and runs it."""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

import uvloop

from pdcore import VERSION, aliases, logs, output
from pdcore.errors import FatalError
from pdcore.processes import die_with_parent
from pdcore.serving import raise_file_limit
from pdcore.settings import ServiceSettings, Settings, load, mistyped_secrets, repeated_secrets

log = logging.getLogger(__name__)


class Command(NamedTuple):
    """A subcommand. Its module is imported on use, so that each loads only what it needs."""

    summary: str
    module: str
    """The module has `async def run(settings)`, which may return an exit status."""
    settings: str

    def settings_model(self) -> type[Settings]:
        model: type[Settings] = getattr(importlib.import_module(self.module), self.settings)
        return model


COMMANDS = {
    "up": Command("start a whole cluster on this machine", "pdgate.up", "UpSettings"),
    "router": Command("run the router", "router.main", "RouterSettings"),
    "bootstrap": Command("run a standalone registry", "bootstrap.main", "RegistrySettings"),
    "worker": Command("run one node of a worker", "workers.main", "WorkerSettings"),
    "status": Command(
        "show workers, ranks, links and incidents", "pdgate.status", "StatusSettings"
    ),
    "role": Command("change a running worker's role", "pdgate.role", "RoleSettings"),
    "bench": Command("load an OpenAI-compatible server", "pdgate.bench", "BenchSettings"),
}


def _usage() -> str:
    lines = [f"  {name:<11}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: pdgate COMMAND [--help]", "", *lines])


def _run(name: str, argv: Sequence[str]) -> int:
    command = COMMANDS[name]
    settings = load(command.settings_model(), f"pdgate {name}", argv)
    if is_service := isinstance(settings, ServiceSettings):
        logs.configure(name, settings.log_level, settings.log_format)
    else:
        logs.configure(name, logging.getLevelName(logging.WARNING))
    for typed, meant in mistyped_secrets(type(settings), os.environ).items():
        log.warning("%s is not a setting, so it protects nothing: did you mean %s?", typed, meant)
    for flag in repeated_secrets(type(settings), argv):
        log.warning("%s was given more than once, and only its last value is used", flag)
    raise_file_limit()
    # A command that prints a report must wait for its reader, and a service must not.
    with output.never_blocking() if is_service else contextlib.nullcontext():
        return int(uvloop.run(importlib.import_module(command.module).run(settings)) or 0)


def main(argv: Sequence[str] | None = None) -> int:
    die_with_parent()
    if argv is None:  # This is the `pdgate` command itself, and not a call from another program.
        aliases.skip_old_arguments()
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(f"pdgate {VERSION}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        print(f"pdgate: no command {name!r}\n{_usage()}", file=sys.stderr)
        return 2
    try:
        return _run(name, rest)
    except FatalError as error:
        print(f"pdgate {name}: {logs.printable(str(error))}", file=output.queued(sys.stderr))
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own report would wait for ever on a pipe that nobody reads.
        log.exception("pdgate %s failed", name)
        return 1
    finally:
        output.drain()
