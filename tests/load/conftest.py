import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def isolation():
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        pytest.exit("The tools could reach beyond this machine. Run these tests with `make test-load`", 1)
