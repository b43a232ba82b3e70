"""How each kind of engine is asked to hand off KV, and to resume a broken stream."""

from bootstrap import records
from router.dialects.base import Dialect
from router.dialects.sglang import Native, SGLang
from router.dialects.trtllm import TensorRtLlm
from router.dialects.vllm import Mooncake, Nixl

DIALECTS: dict[records.Dialect | None, Dialect] = {
    "native": Native(),
    "sglang": SGLang(),
    "vllm-nixl": Nixl(),
    "vllm-mooncake": Mooncake(),
    "trtllm": TensorRtLlm(),
}
PLAIN = Dialect()
"""The dialect of a worker whose engine is not known."""
