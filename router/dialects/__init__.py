"""How each kind of engine is asked to hand off KV. One small module for each."""

from bootstrap import records
from router.dialects.base import Dialect
from router.dialects.sglang import Native, SGLang

DIALECTS: dict[records.Dialect | None, Dialect] = {"native": Native(), "sglang": SGLang()}
PLAIN = Dialect()
"""For a worker of any other dialect."""
