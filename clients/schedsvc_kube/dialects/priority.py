"""Priority classes that are named outside a pod's spec."""

from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import PriorityClass

_HIGHEST_USER_PRIORITY = 1_000_000_000


def use_priority_class(reading: Reading, name: str) -> None:
    """A system class counts only in the spec, where the cluster's admission rules see it."""
    if not name or name == reading.pod.spec.priority_class_name:
        return
    found = reading.get(PriorityClass, name)
    if found and found.value <= _HIGHEST_USER_PRIORITY:
        reading.priority = found.value
        reading.never_preempts |= found.preemption_policy == "Never"
    else:
        why = "is for system pods" if found else "was not found"
        reading.warnings.append(f"PriorityClass {name} {why}, so the pod's own priority counts")
