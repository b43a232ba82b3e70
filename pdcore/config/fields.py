"""How a field of a settings model is named and written as a flag, a variable or a file's key."""

import typing
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, BaseModel, SecretStr
from pydantic.fields import FieldInfo

from pdcore.config.keyring import check_secret

Secret = Annotated[SecretStr, AfterValidator(check_secret)]


@dataclass(frozen=True)
class Flag:
    """Options for a field's flag, which go in the field's `Annotated`.

    A list field is a flag that can be repeated. With `words`, each use takes several words, which
    extend the list, or form one item of it if it is `grouped`. In a variable, commas separate uses.
    """

    aliases: tuple[str, ...] = ()
    metavar: str | None = None
    words: bool = False
    grouped: bool = False
    positional: bool = False
    hidden: bool = False


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str:
    return "PDGATE_" + field.upper()


def key_name(text: str) -> str:
    """A file may spell a setting as `log_level`, `log-level` or `--log-level`."""
    return text.removeprefix("--").replace("-", "_")


def flag_of(field: FieldInfo) -> Flag:
    return next((item for item in field.metadata if isinstance(item, Flag)), Flag())


def is_list(field: FieldInfo) -> bool:
    return typing.get_origin(field.annotation) in (list, tuple)


def from_text(field: FieldInfo, text: str) -> object:
    """The value of a field that is given as one string, as in a variable."""
    if not is_list(field):
        return text
    if flag_of(field).grouped:
        return [use.split() for use in text.split(",") if use.strip()]
    return text.replace(",", " ").split()


def secret_fields(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """A secret `x` can be read from a file if the model also has a field `x_file`."""
    return {
        n: field for n, field in model.model_fields.items() if field.annotation == Secret | None
    }
