"""What the fork server imports once, so that no test process has to."""

import aiohttp.web  # noqa: F401
import httpx  # noqa: F401
import torch  # noqa: F401

import pdgate.cli  # noqa: F401
import router.main  # noqa: F401
import workers.main
import workers.node.app
import workers.rank.executor
import workers.rank.main  # noqa: F401
