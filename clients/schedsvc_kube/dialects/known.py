"""The objects that dialects look up, whether they come from files or from a cluster."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from schedsvc_kube.objects import Object, Pod

K = TypeVar("K", bound=Object)
T = TypeVar("T")

_MAX_DERIVED = 4096


class Known:
    """Objects by kind and key. Whoever changes them calls `changed`."""

    def __init__(
        self,
        objects_of: Callable[[type[Any]], Mapping[str, Any]],
        is_complete: Callable[[type[Any]], bool],
    ) -> None:
        self._objects_of = objects_of
        self.is_complete = is_complete
        """Whether an object of this kind that is not here does not exist."""
        self.members: dict[str, dict[str, Pod]] = {}
        """The pods that have not finished, by gang and key."""
        self._derived: collections.OrderedDict[tuple[object, str], tuple[Object, Any]]
        self._derived = collections.OrderedDict()
        self._overall: dict[object, Any] = {}

    def of(self, kind: type[K]) -> Mapping[str, K]:
        return self._objects_of(kind)

    def derived(self, item: K, work_out: Callable[[K, "Known"], T]) -> T:
        """Works out once what all the pods of a gang would otherwise each work out."""
        key = (work_out, item.title)
        kept = self._derived.get(key)
        if kept is None or kept[0] is not item:
            kept = self._derived[key] = (item, work_out(item, self))
            if len(self._derived) > _MAX_DERIVED:
                self._derived.popitem(last=False)
        result: T = kept[1]
        return result

    def overall(self, kind: type[Object], work_out: Callable[["Known"], T]) -> T:
        """The same, for what rests on all the objects of one kind."""
        if kind not in self._overall:
            self._overall[kind] = work_out(self)
        result: T = self._overall[kind]
        return result

    def changed(self, kind: type[Object]) -> None:
        """What is derived may rest on its own object, and on those of the whole cluster."""
        self._overall.pop(kind, None)
        if not kind.namespaced:
            self._derived.clear()
