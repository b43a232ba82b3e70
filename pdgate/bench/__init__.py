"""`pdgate bench`: load for any OpenAI-compatible server, and a report of how it went."""

from pdgate.bench.main import run
from pdgate.bench.settings import BenchSettings

__all__ = ["BenchSettings", "run"]
