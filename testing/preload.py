"""What the fork server imports once, so that no test process has to."""

import gc

import aiohttp.web  # noqa: F401
import httpx  # noqa: F401
import pytest  # noqa: F401
import torch  # noqa: F401

import pdgate.cli  # noqa: F401
import router.main  # noqa: F401
import tests.engines.fakes.sglang
import tests.engines.fakes.trtllm
import tests.engines.fakes.vllm
import tests.engines.fleet  # noqa: F401
import workers.main
import workers.node.app
import workers.rank.executor
import workers.rank.main  # noqa: F401

gc.freeze()  # or each child's first collection would copy the whole heap
