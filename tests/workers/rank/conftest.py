import os
from unittest import mock

import pytest

from tests.workers.rank import fake_cuda, fake_nccl


@pytest.fixture
def fake_gpu(monkeypatch):
    """Lets `Local(model, device="cuda")` run on the CPU. Gives the counts of what it then does."""
    fake_nccl.install(monkeypatch)
    fake_cuda.calls.clear()
    with mock.patch.dict(os.environ):
        yield fake_cuda.calls
