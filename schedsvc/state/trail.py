"""Which nodes differ between two states, found without looking at the others.

Every state has a trail: the nodes that it has changed, latest first. A fork starts on its parent's
trail, so two states can differ only in the nodes between their heads and the point where they meet.
"""

import msgspec

_STAGE = 4096
"""At each multiple of this length, the stage before the last is let go, to bound memory."""


class Trail(msgspec.Struct, eq=False, gc=False):
    """One step of a trail, and through `before` all the earlier ones."""

    node: str = ""
    before: "Trail | None" = None
    length: int = 0
    stage: "Trail | None" = None
    """The step that began its stage, unless it is that step itself."""


def extend_trail(trail: Trail, node: str) -> Trail:
    length, stage = trail.length + 1, trail.stage or trail
    if length % _STAGE:
        return Trail(node, trail, length, stage)
    stage.before = None
    return Trail(node, trail, length)


def nodes_between(one: Trail | None, other: Trail | None, max_steps: int) -> set[str] | None:
    """The nodes changed on either trail since they parted. None if they do not meet so soon."""
    nodes: set[str] = set()
    for _ in range(max_steps):
        if one is None or other is None:
            break
        if one is other:
            return nodes
        if one.length < other.length:
            one, other = other, one
        nodes.add(one.node)
        one = one.before
    return None
