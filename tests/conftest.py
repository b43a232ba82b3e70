import pytest
from hypothesis import settings

from pdcore.serving import raise_file_limit
from testing.cluster import Cluster
from testing.processes import Services

raise_file_limit()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as started:
        yield started


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as started:
        yield started
