"""What every service shares: addresses, errors, auth, settings, logging and serving."""

VERSION = "0.1.0"
