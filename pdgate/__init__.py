"""The command line."""

from pdcore import aliases

aliases.install()
