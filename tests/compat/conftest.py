from pathlib import Path

import pytest

from schedsvc_tools.release import Release
from tests.store.support import postgres  # noqa: F401


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return Release(Path(__file__).with_name("released.tar.xz"), tmp_path_factory.mktemp("released"))
