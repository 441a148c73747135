from collections import defaultdict

import pytest

from schedsvc.store import open_store
from tests.store.support import postgres  # noqa: F401
from tests.support.memory_store import MemoryCell, MemoryStore


@pytest.fixture
def new_url(request, tmp_path_factory):
    def make(kind):
        if kind == "memory":
            return kind
        if kind == "sqlite":
            return f"sqlite:///{tmp_path_factory.mktemp('store')}/state.db"
        return request.getfixturevalue("postgres").create_database()

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, new_url):
    return new_url(request.param)


@pytest.fixture
async def opened():
    """Opens stores, and closes them after the test."""
    stores, cells = [], defaultdict(MemoryCell)

    async def open_one(url, **options):
        if url == "memory":
            return MemoryStore(cells[url])
        stores.append(await open_store(url, **{"lease_seconds": 60} | options))
        return stores[-1]

    yield open_one
    for store in stores:
        await store.close()


@pytest.fixture
async def store(url, opened):
    store = await opened(url)
    assert await store.acquire("here:1")
    return store
