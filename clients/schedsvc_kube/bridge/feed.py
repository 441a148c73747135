"""Sends the service each record of one kind when it has changed."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Generic

import structlog

from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc_kube.batches import batches
from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.sending import M, Mend, Send, send_each
from schedsvc_kube.errors import ManifestError

_log = structlog.get_logger()


class Feed(Generic[M]):
    """One kind of record. `build` gives a key's message, or None if it should not exist."""

    def __init__(
        self,
        build: Callable[[str], M | None],
        put: Send[M],
        remove: Callable[[list[str]], Awaitable[object]],
        mend: Mend[M] | None = None,
    ) -> None:
        self.mend = mend
        self.sent: dict[str, M] = {}
        self.refused: dict[str, str] = {}
        self._build, self._put, self._remove = build, put, remove
        self._stale: set[str] = set()
        self._forced: set[str] = set()

    def touch(self, keys: Iterable[str], *, even_if_unchanged: bool = False) -> None:
        (self._forced if even_if_unchanged else self._stale).update(keys)

    def take_changes(self) -> tuple[dict[str, M], list[str]]:
        """The records to put and the keys to remove, which count as sent from now on."""
        changed, gone = {}, []
        for key in sorted(self._stale | self._forced):
            self.refused.pop(key, None)
            try:
                message = self._build(key)
            except ManifestError as error:
                self._note_refusal(key, str(error))
                message = None
            if message is None:
                if self.sent.pop(key, None) is not None:
                    gone.append(key)
            elif key in self._forced or message != self.sent.get(key):
                changed[key] = self.sent[key] = message
        self._stale, self._forced = set(), set()
        return changed, gone

    def drop(self, refused: dict[str, str]) -> None:
        for key, why in refused.items():
            del self.sent[key]
            self._note_refusal(key, why)

    async def flush(self) -> None:
        changed, gone = self.take_changes()
        refused = await send_each(changed, self._put, self.mend)
        self.drop(refused)
        # An earlier version of what is refused would be a false one.
        for keys in batches([*gone, *refused], len):
            await self._remove(keys)

    def _note_refusal(self, key: str, why: str) -> None:
        self.refused[key] = why
        metrics.LEFT_OUT.inc()
        _log.error("an object is left out", name=key, error=why)


def namespaced_name(key: str) -> NamespacedName:
    namespace, _, name = key.partition("/")
    return NamespacedName(namespace=namespace, name=name)
