"""The rule for volumes, and the applier's choice of storage for those that have none yet."""

from schedsvc.placement.volumes.bindings import bind_volumes, broken_binding
from schedsvc.placement.volumes.check import volumes

__all__ = ["bind_volumes", "broken_binding", "volumes"]
