import pytest

from tests.bootstrap.conftest import start  # noqa: F401
from tests.operations.kubernetes import ApiServer


@pytest.fixture(scope="package")
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")).started() as server:
        yield server
