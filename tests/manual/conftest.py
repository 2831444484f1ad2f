import pytest
from live_servers import serving
from manual.shell import answer, own_shell


@pytest.fixture
def shell(tmp_path):
    return own_shell(tmp_path)


@pytest.fixture
def clone(shell):
    return shell.become_clone()


@pytest.fixture(scope="session")
def expected(server):
    """Every way to serve the model must give this answer."""
    return answer(server)


@pytest.fixture(scope="module")
def small_server(small_model):
    with serving(small_model) as running:
        yield running
