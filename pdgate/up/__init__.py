"""`pdgate up`: a whole cluster on this machine."""

from pdgate.up.main import run
from pdgate.up.settings import UpSettings

__all__ = ["UpSettings", "run"]
