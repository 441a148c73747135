import pytest

from tests.history.support import Fleet
from tests.store.conftest import new_url, url  # noqa: F401
from tests.store.support import postgres  # noqa: F401


@pytest.fixture
def fleet(start_server, url):  # noqa: F811
    return Fleet(start_server, url)
