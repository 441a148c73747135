from tests.store.conftest import new_url, url  # noqa: F401
from tests.store.support import postgres  # noqa: F401
