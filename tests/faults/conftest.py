from tests.store.support import postgres  # noqa: F401
