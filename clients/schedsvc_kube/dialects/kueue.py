"""Kueue works above any scheduler. This only tells users whose pods it has not handled."""

from schedsvc_kube.dialects.base import Dialect
from schedsvc_kube.dialects.reading import Reading

_PREFIX = "kueue.x-k8s.io/"
# What Kueue adds to the pods that it manages, apart from its scheduling gates.
_MARKS = tuple(_PREFIX + each for each in ("managed", "podset", "tas", "workload"))
_UNJUDGED = {
    _PREFIX + "podset-required-topology": "schedsvc.io/required-topology",
    _PREFIX + "podset-slice-required-topology": "subgroups",
    _PREFIX + "podset-slice-required-topology-constraints": "subgroups",
    _PREFIX + "pod-group-name": "a PodGroup",
}
_IGNORED = {
    _PREFIX + "podset-preferred-topology": "schedsvc.io/preferred-topology",
    _PREFIX + "queue-name": "schedsvc.io/queue",
    _PREFIX + "priority-class": "priorityClassName",
    _PREFIX + "max-exec-time-seconds": "schedsvc.io/max-runtime",
}


class Kueue(Dialect):
    """Without Kueue, nothing would keep a pod to what its keys ask for."""

    def read(self, reading: Reading) -> None:
        pod = reading.pod
        marks = pod.metadata.labels.keys() | pod.metadata.annotations.keys()
        gated = any(gate.name.startswith(_PREFIX) for gate in pod.spec.scheduling_gates)
        if gated or not marks.isdisjoint(_MARKS):
            return
        for key in sorted(marks & _UNJUDGED.keys()):
            reading.unjudged.append(f"{key} (it needs Kueue; without that, use {_UNJUDGED[key]})")
        if not pod.admitted:  # In a cluster, an owner's labels may be there for a Kueue that runs.
            marks.update(*(owner.metadata.labels for owner in reading.owners))
        for key in sorted(marks & _IGNORED.keys()):
            reading.warnings.append(f"{key} needs Kueue; without that, use {_IGNORED[key]}")
