"""Durable bytes: one small interface, on SQLite or PostgreSQL."""

from schedsvc.store.base import FORMAT, Chunk, Item, LogRecord, Position, Store
from schedsvc.store.errors import LeaseLostError, StoreDamagedError, StoreError, StoreRefusedError
from schedsvc.store.url import DEFAULT_CELL, DEFAULT_LEASE_SECONDS, open_store

__all__ = [
    "DEFAULT_CELL",
    "DEFAULT_LEASE_SECONDS",
    "FORMAT",
    "Chunk",
    "Item",
    "LeaseLostError",
    "LogRecord",
    "Position",
    "Store",
    "StoreDamagedError",
    "StoreError",
    "StoreRefusedError",
    "open_store",
]
