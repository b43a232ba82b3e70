"""What every service shares: addresses, errors, auth, settings, logging and serving."""

from pdcore import aliases

VERSION = "0.2.0"

aliases.install()
