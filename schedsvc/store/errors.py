"""What can go wrong with a store. No message holds a password."""


class StoreError(Exception):
    """The store failed, and may work later. After a write, the write's outcome is unknown."""


class LeaseLostError(StoreError):
    """This process does not lead, so the write was not made."""


class StoreRefusedError(StoreError):
    """Trying again will not help: a bad URL, or a store that is in use, foreign or too new."""


class StoreDamagedError(StoreRefusedError):
    """What the store holds is not what was written."""

    def __init__(self, store: str, problem: str) -> None:
        super().__init__(f"the store {store} is damaged ({problem}); restore it from a backup")
        self.store = store
        self.problem = problem
