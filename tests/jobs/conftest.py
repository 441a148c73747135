import pytest

from tests.jobs.support import Fleet


@pytest.fixture
def bare_fleet(start_server):
    return Fleet(start_server)


@pytest.fixture
def fleet(bare_fleet):
    bare_fleet.add_nodes(3)
    return bare_fleet
