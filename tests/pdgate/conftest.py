from tests.bootstrap.conftest import start  # noqa: F401
