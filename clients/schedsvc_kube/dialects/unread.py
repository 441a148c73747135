"""Names the labels and annotations of known schedulers that no dialect has read."""

from collections.abc import Iterator

from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.dialects.registry import DIALECTS
from schedsvc_kube.objects import Namespace, Object, Pod

_DOMAINS = tuple(domain for each in DIALECTS for domain in each.domains)
_UNDERSTOOD = {key for each in DIALECTS for key in each.understood}
_POD_LABELS = {key for each in DIALECTS for key in each.pod_labels}
_POD_ANNOTATIONS = {key for each in DIALECTS for key in each.pod_annotations}
_NAMESPACE_ANNOTATIONS = {key for each in DIALECTS for key in each.namespace_annotations}


def unread_keys(reading: Reading) -> Iterator[str]:
    pod = reading.pod
    for holder in reading.holders:
        for what, key in _marks(holder):
            if key in _POD_LABELS or key in _POD_ANNOTATIONS:
                if place := _missing_from(pod, key):
                    yield f"{_warning(what, key, holder)}: it must be {place} of the pod"
            elif _is_known(key) and key not in _UNDERSTOOD:
                yield _warning(what, key, holder)
    if namespace := reading.get(Namespace, pod.metadata.namespace):
        for what, key in _marks(namespace):
            if _is_known(key) and not (what == "annotation" and key in _NAMESPACE_ANNOTATIONS):
                yield _warning(what, key, namespace)


def _marks(item: Object) -> list[tuple[str, str]]:
    labels = [("label", key) for key in item.metadata.labels]
    return labels + [("annotation", key) for key in item.metadata.annotations]


def _is_known(key: str) -> bool:
    return key.partition("/")[0].endswith(_DOMAINS)


def _missing_from(pod: Pod, key: str) -> str:
    """Operators often write a key in several places, and the right one is among them."""
    if key in _POD_LABELS:
        return "" if key in pod.metadata.labels else "a label"
    return "" if key in pod.metadata.annotations else "an annotation"


def _warning(what: str, key: str, holder: Object) -> str:
    where = "" if isinstance(holder, Pod) else f" of {holder.title}"
    return f"{what} {key}{where} is not honoured"
