"""The router: admits, places, attempts and relays requests."""

from pdcore import aliases

aliases.install()
