"""Holds keep room for a workload that does not fit, so that smaller work cannot starve it.

`earliest` finds where and when the room comes free, and `keeper` decides who holds it. The check
that keeps other work out is `placement/plugins/holds.py`.
"""

from schedsvc.planning.holds.keeper import HoldKeeper, HoldTimes

__all__ = ["HoldKeeper", "HoldTimes"]
