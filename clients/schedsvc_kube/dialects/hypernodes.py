"""Volcano's HyperNodes, a tree of network domains, as node labels that a gang can require."""

from typing import Any

import re2
from msgspec import field

from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.layout import Locality, locality
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects import Node, Object
from schedsvc_kube.objects.base import Int32, LabelSelector, Part


class ExactMatch(Part):
    """One member, by its name."""

    name: str


class RegexMatch(Part):
    """Nodes, by a pattern that is found in their names."""

    pattern: str


class MemberSelector(Part):
    """It has one of the three."""

    exact_match: ExactMatch | None = None
    regex_match: RegexMatch | None = None
    label_match: LabelSelector | None = None


class HyperNodeMember(Part):
    """Its type is "Node" or "HyperNode"."""

    type: str
    selector: MemberSelector = field(default_factory=MemberSelector)


class HyperNodeSpec(Part):
    """A lower tier is a narrower domain."""

    tier: Int32 = 1
    tier_name: str = ""
    members: tuple[HyperNodeMember, ...] = ()


class HyperNode(Object):
    """The HyperNode of topology.volcano.sh."""

    spec: HyperNodeSpec = field(default_factory=HyperNodeSpec)


class NetworkTopology(Part):
    """How high in the tree a gang may reach."""

    mode: str = "hard"
    highest_tier_allowed: Int32 | None = None
    highest_tier_name: str = ""


def _level(tier: int) -> str:
    return f"hypernode.schedsvc.io/tier-{tier}"


class Fabric:
    """All the HyperNodes. A node or HyperNode that several claim belongs to the first by name."""

    def __init__(self, known: Known) -> None:
        found = [each for _, each in sorted(known.of(HyperNode).items())]
        self._tiers = sorted({each.spec.tier for each in found})
        self._tiers_by_name = {each.spec.tier_name: each.spec.tier for each in found}
        self._holders: dict[tuple[str, str], HyperNode] = {}
        self._patterns: list[tuple[Any, HyperNode]] = []
        self._selectors: list[tuple[LabelSelector, HyperNode]] = []
        self._faults: list[str] = []
        for holder in found:
            for member in holder.spec.members:
                self._add(holder, member)

    def labels_of(self, node: Node) -> dict[str, str]:
        """For each tier, the widest HyperNode above the node that is of no higher tier."""
        labels: dict[str, str] = {}
        holder = self._holder_of(node)
        while holder:
            tier = holder.spec.tier
            labels |= {_level(each): holder.key for each in self._tiers if each >= tier}
            above = self._holders.get(("HyperNode", holder.key))
            holder = above if above and above.spec.tier > tier else None
        return labels

    def locality(self, wish: NetworkTopology) -> Locality | None:
        """None if no HyperNode could meet it. The lowest tier is preferred, as in Volcano."""
        if self._faults:
            raise ManifestError(self._faults[0])
        if wish.mode not in ("hard", "soft"):
            raise ManifestError(f"network topology: expected hard or soft, not {shown(wish.mode)}")
        tiers = self._tiers[::-1]
        if wish.mode != "hard":
            allowed = tiers
        elif wish.highest_tier_name:
            named = self._tiers_by_name.get(wish.highest_tier_name)
            allowed = [tier for tier in tiers if named is not None and tier <= named]
        else:
            most = 1 if wish.highest_tier_allowed is None else wish.highest_tier_allowed
            allowed = [tier for tier in tiers if tier <= most]
        if not allowed:
            return None
        required = _level(allowed[0]) if wish.mode == "hard" else ""
        return locality(required, _level(allowed[-1]), [*map(_level, allowed)])

    def _add(self, holder: HyperNode, member: HyperNodeMember) -> None:
        selector = member.selector
        if selector.exact_match:
            self._holders.setdefault((member.type, selector.exact_match.name), holder)
        elif member.type != "Node":
            self._faults.append(f"{holder.title}: a member that is no Node needs an exactMatch")
        elif selector.label_match:
            self._selectors.append((selector.label_match, holder))
        elif selector.regex_match:
            options = re2.Options()
            options.log_errors = False
            try:
                self._patterns.append((re2.compile(selector.regex_match.pattern, options), holder))
            except re2.error:
                self._faults.append(f"{holder.title}: regexMatch is not a regular expression")

    def _holder_of(self, node: Node) -> HyperNode | None:
        labels = node.metadata.labels
        return (
            self._holders.get(("Node", node.key))
            or next((each for pattern, each in self._patterns if pattern.search(node.key)), None)
            or next((each for chosen, each in self._selectors if chosen.matches(labels)), None)
        )
