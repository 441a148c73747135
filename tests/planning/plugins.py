"""Plugins as users write them: they declare no traits, so planners may assume nothing of them."""

from schedsvc.model.allocation import State
from schedsvc.plugins import Check, Horizon, Rejection, Remedy

TOO_LOW = Rejection("clearance", "clearance_too_low", "clearance too low")
OTHER_ZONE = Rejection("volumes", "other_zone", "its volume is elsewhere", remedy=Remedy.EVICTION)


class Clearance(Check):
    local = True

    def __init__(self, level):
        self.level = level

    def reject(self, cluster, node):
        level = int(node.labels.get("clearance", 0))
        return TOO_LOW.short(self.level, level) if level < self.level else None


def clearance(shape, horizon):
    """Reads labels: a task labelled `clearance` needs a node whose `clearance` is as high."""
    level = dict(shape.labels).get("clearance")
    return Clearance(int(level)) if level else None


class OneZone(Check):
    def __init__(self, volume, horizon):
        self.label, self.horizon = ("volume", volume), horizon

    def reject(self, cluster, node):
        for user in cluster.allocations.values():
            gone = user.state is State.STOPPING and self.horizon is Horizon.LATER
            if self.label in user.task.shape.labels and not gone:
                home = cluster.nodes.get(user.node)
                if home and home.labels.get("zone") != node.labels.get("zone"):
                    return OTHER_ZONE
        return None


def one_zone(shape, horizon):
    """Reads other nodes: all tasks with one value of the label `volume` lie in one `zone`."""
    volume = dict(shape.labels).get("volume")
    return OneZone(volume, horizon) if volume and horizon is not Horizon.EMPTY else None
