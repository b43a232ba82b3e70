"""Secrets: what one may contain, and the kind that can be rotated while a service runs."""

from collections.abc import Sequence

from pydantic import SecretStr


def check_secret(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()  # A secret from a file ends in a newline.
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("must be printable ASCII, and not empty")
    return SecretStr(text)


class Keyring(SecretStr):
    """A secret with several valid values, which a reload replaces. The first one is sent.

    With no value it is false, like a secret that is not set. Read it at each use, from any thread.
    """

    def __init__(self, values: Sequence[str]) -> None:
        self.values = tuple(values)

    def get_secret_value(self) -> str:
        return next(iter(self.values), "")

    def __len__(self) -> int:
        return len(self.get_secret_value())

    def _display(self) -> str:
        return "**********" if self else ""


def values_of(secret: SecretStr | None) -> tuple[str, ...]:
    """Every value that is valid now."""
    if isinstance(secret, Keyring):
        return secret.values
    return (secret.get_secret_value(),) if secret else ()


def snapshot(secret: SecretStr | None) -> SecretStr | None:
    """The value that is sent now, as a secret that no reload changes."""
    if isinstance(secret, Keyring):
        return SecretStr(secret.get_secret_value()) if secret else None
    return secret
