import pytest

from tests.support import projects
from tests.support.workplace import Workplace


@pytest.fixture
def place(tmp_path, fake_driver):
    return Workplace(tmp_path, fake_driver)


@pytest.fixture
def host(tmp_path):
    """The address of a server of the folder `served`."""
    (tmp_path / "served").mkdir()
    with projects.serve(tmp_path / "served") as server:
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
