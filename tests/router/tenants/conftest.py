import pytest

from tests.router.tenants.config_file import ConfigFile


@pytest.fixture
def config(tmp_path):
    return ConfigFile(tmp_path / "router.yaml")
