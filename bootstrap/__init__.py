"""The registry: which workers exist, and which of them may get traffic."""

from pdcore import aliases

aliases.install()
