import pytest

from pdcore.serving import raise_file_limit
from tests.support.processes import Services

raise_file_limit()


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as started:
        yield started
