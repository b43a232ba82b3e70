import pytest
import torch

from tests.gpu import REHEARSAL
from tests.workers.rank import fake_nccl


@pytest.fixture(scope="session", autouse=True)
def needs_a_gpu():
    """A failure and not a skip: whoever asks for these tests must not get a green run of none."""
    if REHEARSAL:
        fake_nccl.prepare()
    elif not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} sees no GPU", returncode=1)
