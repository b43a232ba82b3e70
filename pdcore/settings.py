"""A command's pydantic model defines its flags, its variables and their reference page."""

import argparse
import difflib
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
)
from pydantic.fields import FieldInfo

from pdcore.addresses import Endpoint, parse_host
from pdcore.config.fields import Flag as Flag
from pdcore.config.fields import Secret as Secret
from pdcore.config.fields import flag_name as flag_name
from pdcore.config.fields import flag_of as flag_of
from pdcore.config.fields import from_text, is_list, secret_fields
from pdcore.config.fields import variable_name as variable_name
from pdcore.config.reloading import Reloader
from pdcore.config.sources import Sources
from pdcore.errors import FatalError


def _fold(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_fold)
Host = Annotated[str, AfterValidator(parse_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
Url = Annotated[str, AfterValidator(lambda text: Endpoint.parse(text).url)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    """The base of every command's settings. A subclass's docstring is shown by `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    sections_model: ClassVar[type[BaseModel] | None] = None
    """What the command's config file may hold besides flags."""
    _reloader: Reloader | None = PrivateAttr(default=None)

    @property
    def reloader(self) -> Reloader | None:
        """The watcher of the files that these settings came from, or None if there are no files."""
        return self._reloader


class ServiceSettings(Settings):
    """The flags that every service takes."""

    host: Host = Field(default="127.0.0.1", description="Address to listen on.")
    cluster_token: Secret | None = Field(
        default=None,
        description="Shared secret for registration, admin routes, workers and links.",
    )
    log_level: Annotated[Literal["debug", "info", "warn", "warning", "error"], AnyCase] = Field(
        default="info", description="Least severe level that is logged."
    )
    log_format: Annotated[Literal["text", "json"], AnyCase] = Field(
        default="text", description="Lines of text, or one JSON object per line."
    )
    config: Annotated[Path | None, Flag(metavar="FILE")] = Field(
        default=None, description="A YAML file that gives flags by name."
    )
    cluster_token_file: Path | None = Field(
        default=None,
        description="A file with the cluster token. Tokens on further lines are accepted too.",
    )


S = TypeVar("S", bound=Settings)


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    for kind in (field.annotation, *typing.get_args(field.annotation)):
        kind = typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind
        if typing.get_origin(kind) is Literal:
            return tuple(map(str, typing.get_args(kind)))
    return ()


def default_of(field: FieldInfo) -> str:
    """A field's default as a user would type it; empty if there is none to show."""
    default = field.default
    if (
        field.is_required()
        or isinstance(default, bool)
        or not isinstance(default, str | int | float)
    ):
        return ""
    return f"{default:g}" if isinstance(default, float) else str(default)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):  # Their values may be secrets.
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("--")]
            message = f"unrecognized arguments: {' '.join(flags)}" if flags else message
        raise FatalError(f"{message} (see {self.prog} --help)")


def _add_flag(parser: argparse.ArgumentParser, name: str, field: FieldInfo) -> None:
    flag, text = flag_of(field), field.description or ""
    text += f" Default: {default}." if (default := default_of(field)) else ""
    options: dict[str, Any] = {
        "help": argparse.SUPPRESS if flag.hidden else text.replace("%", "%%")
    }
    if field.annotation is bool:
        options["action"] = "store_true"
    else:
        options["metavar"] = (
            flag.metavar or "|".join(choices_of(field)) or name.split("_")[-1].upper()
        )
    if is_list(field):
        options["action"] = "extend" if flag.words and not flag.grouped else "append"
        options |= {"nargs": "+" if flag.grouped else "*"} if flag.words else {}
    if flag.positional:
        parser.add_argument(name, nargs="?", **options)
    else:
        parser.add_argument(flag_name(name), *flag.aliases, dest=name, **options)


def repeated_secrets(model: type[Settings], argv: Sequence[str]) -> list[str]:
    """The secret flags that `argv` gives different values, of which only the last one counts."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, field in secret_fields(model).items():
        parser.add_argument(flag_name(name), *flag_of(field).aliases, dest=name, action="append")
    given = vars(parser.parse_known_args(argv)[0])
    return [flag_name(name) for name, values in given.items() if len(set(values)) > 1]


def mistyped_secrets(model: type[Settings], environ: Mapping[str, str]) -> dict[str, str]:
    """Maps each variable that looks like a misspelling of an unset secret to the right name."""
    unknown = environ.keys() - map(variable_name, model.model_fields)
    return {
        typed: meant
        for meant in map(variable_name, secret_fields(model))
        for typed in difflib.get_close_matches(meant, unknown, cutoff=0.9)
        if meant not in environ
    }


def load(
    model: type[S], prog: str, argv: Sequence[str], environ: Mapping[str, str] = os.environ
) -> S:
    """Read settings. A flag wins over its `PDGATE_*` variable, which wins over `--config`."""
    parser = _Parser(
        prog=prog,
        description=model.__doc__,
        epilog="Every flag can also be set as PDGATE_<FLAG>, such as PDGATE_LOG_LEVEL.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    values: dict[str, object] = {}
    for name, field in model.model_fields.items():
        _add_flag(parser, name, field)
        text = environ.get(variable_name(name), "")
        # Kubernetes sets PDGATE_PORT=tcp://... in every pod, if a Service is named pdgate.
        if text and not (name.endswith("port") and text.startswith("tcp://")):
            values[name] = from_text(field, text)
    sources = Sources(model, model.sections_model, vars(parser.parse_args(argv)), values)
    reading = sources.read({})
    if not (reading.contents or any(len(valid) > 1 for valid in reading.secrets.values())):
        return reading.settings
    reloader = Reloader(sources, reading)
    settings = reading.settings.model_copy(update=reloader.keyrings)
    settings._reloader = reloader if reading.contents else None
    return settings
