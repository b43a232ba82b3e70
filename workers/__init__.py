"""Workers: one model instance each, on one or more ranks."""

from pdcore import aliases

aliases.install()
