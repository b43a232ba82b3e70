"""What every service shares: addresses, errors, auth, settings, logging and serving."""

from pdcore import aliases

VERSION = "0.1.0"

aliases.install()
