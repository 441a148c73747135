"""Small random gangs and fleets as plain data, and a brute force that shares no code with ours."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.task_pb2 import AffinityTerm
from schedsvc_client import node, subgroup, task, workload

CARD_GIB = 8
LEVELS = ["zone", "rack"]


@dataclass
class Machine:
    name: str
    cpu: int
    cards: int
    labels: dict

    def message(self):
        size = f"{CARD_GIB}Gi"
        return node(self.name, cpu=self.cpu, gpus=self.cards, gpu_memory=size, labels=self.labels)

    def domain(self, level):
        keys = LEVELS[: LEVELS.index(level) + 1]
        return tuple(self.labels.get(key) for key in keys) if level in self.labels else None


@dataclass
class Member:
    name: str
    group: str = ""
    cpu: int = 1
    cards: int = 0
    gib: int = 0
    """Of each card. 0 takes it whole."""
    labels: dict = field(default_factory=dict)
    apart: str = ""
    """A node label: it shares no domain with a task labelled `shy`."""
    near: str = ""
    """A node label: it needs the task labelled `leader` in its domain."""

    def message(self):
        def terms(key, label):
            selector = Selector(labels={label: "yes"})
            return [AffinityTerm(topology_key=key, selector=selector)] if key else []

        return task(
            self.name,
            cpu=self.cpu,
            gpus=self.cards,
            gpu_memory=f"{self.gib}Gi" if self.gib else None,
            labels=self.labels,
            subgroup=self.group,
            anti_affinity=terms(self.apart, "shy"),
            affinity=terms(self.near, "leader"),
        )


@dataclass
class Group:
    name: str = ""
    min_tasks: int | None = None
    min_subgroups: int | None = None
    required: str = ""
    preferred: str = ""
    children: list = field(default_factory=list)

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def holds(self, member):
        return any(each.name == member.group for each in self.walk())

    def is_met(self, members):
        needed = len(self.children) if self.min_subgroups is None else self.min_subgroups
        met = sum(child.is_met(members) for child in self.children)
        return met >= needed and sum(map(self.holds, members)) >= (self.min_tasks or 0)

    def is_useful(self, members):
        """It is met, and so is each subgroup that has any of these members."""
        started = (each for each in self.walk() if any(map(each.holds, members)))
        return self.is_met(members) and all(each.is_met(members) for each in started)

    def options(self):
        levels = LEVELS if self.required or self.preferred else ()
        return {
            "required_level": self.required,
            "preferred_level": self.preferred,
            "levels": levels,
        }

    def message(self, members, **terms):
        parts = [
            subgroup(
                each.name,
                parent=parent.name,
                min_tasks=each.min_tasks,
                min_subgroups=each.min_subgroups,
                **each.options(),
            )
            for parent in self.walk()
            for each in parent.children
        ]
        return workload(
            "g",
            [member.message() for member in members],
            subgroups=parts,
            min_subgroups=self.min_subgroups,
            min_tasks=self.min_tasks,
            **self.options(),
            **terms,
        )


def random_machines(pick):
    machines = []
    for index in range(pick.randint(2, 4)):
        labels = {"host": f"n{index}", "zone": pick.choice("ab"), "clearance": pick.choice("13")}
        if pick.random() < 0.9:
            labels["rack"] = pick.choice("12")
        machines.append(Machine(f"n{index}", pick.randint(4, 9), pick.randint(1, 3), labels))
    return machines


def random_tree(pick, name="", depth=0):
    group = Group(name)
    if pick.random() < 0.45:
        choices = [("zone", ""), ("rack", ""), ("rack", ""), ("zone", "rack"), ("", "rack")]
        group.required, group.preferred = pick.choice(choices)
    if pick.random() < (0.6, 0.25, 0)[depth]:
        count = pick.randint(2, 3 - depth)
        group.children = [random_tree(pick, f"{name}s{i}", depth + 1) for i in range(count)]
        group.min_subgroups = pick.choice([None, None, pick.randint(1, count)])
    return group


def random_member(pick, has, name, group):
    member = Member(name, group, pick.choice([1, 2, 2, 3, 3, 4, 5]))
    if "shares" in has:
        member.cpu, member.cards, member.gib = 1, pick.choice([1, 1, 2]), pick.randint(2, 6)
    elif "cards" in has:
        member.cards = pick.randint(0, 2)
    for trait, label, values in [
        ("clearance", "clearance", "123"),
        ("volume", "volume", "xy"),
        ("apart", "shy", ["yes"]),
    ]:
        if trait in has and pick.random() < 0.6:
            member.labels[label] = pick.choice(values)
    if "apart" in has and pick.random() < 0.4:
        member.apart = pick.choice(["host", "host", "zone"])
    return member


def random_gang(seed, traits=("cards", "shares", "clearance", "volume", "apart", "near")):
    """Machines, a tree, and its members."""
    pick = random.Random(seed)
    machines, root = random_machines(pick), random_tree(pick)
    has = set(pick.sample(traits, min(len(traits), pick.randint(1, 2))))
    leaves = [each for each in root.walk() if not each.children]
    members = []
    for index in range(max(pick.randint(3, 6), len(leaves))):
        members.append(random_member(pick, has, f"t{index}", leaves[index % len(leaves)].name))
    for group in root.walk():
        size = sum(map(group.holds, members))
        if "near" in has:  # All are needed, as a leader that is an extra would come too late.
            group.min_tasks, group.min_subgroups = size, None
        elif not group.children:
            group.min_tasks = pick.choice([size, size, pick.randint(int(group is root), size)])
        elif pick.random() < 0.35:
            group.min_tasks = pick.randint(1, size)
    if "near" in has:
        leader = pick.choice(members)
        leader.labels["leader"] = "yes"
        for member in members:
            if member is not leader and pick.random() < 0.5:
                member.near = pick.choice(["host", "zone"])
    return machines, root, members


def has_room(spots):
    """`spots` are members, each with its machine and its cards."""
    cpu, gib = Counter(), Counter()
    for member, machine, cards in spots:
        cpu[machine.name] += member.cpu
        gib.update({(machine.name, card): member.gib or CARD_GIB for card in cards})
        if cpu[machine.name] > machine.cpu:
            return False
    return max(gib.values(), default=0) <= CARD_GIB


def keeps_rules(root, spots):
    """All but `near`, which more members could yet meet."""
    for member, machine, _ in spots:
        if member.labels.get("clearance", "0") > machine.labels["clearance"]:
            return False
    for (one, here, _), (other, there, _) in itertools.permutations(spots, 2):
        volume = one.labels.get("volume")
        if (
            volume
            and volume == other.labels.get("volume")
            and here.domain("zone") != there.domain("zone")
        ):
            return False
        if (
            one.apart
            and "shy" in other.labels
            and here.labels[one.apart] == there.labels[one.apart]
        ):
            return False
    for group in root.walk():
        if group.required:
            homes = {at.domain(group.required) for member, at, _ in spots if group.holds(member)}
            if len(homes) > 1 or None in homes:
                return False
    return has_room(spots)


def has_neighbours(spots):
    leaders = [machine for member, machine, _ in spots if "leader" in member.labels]
    return all(
        any(each.labels[member.near] == machine.labels[member.near] for each in leaders)
        for member, machine, _ in spots
        if member.near
    )


def can_start(machines, root, members, running=(), succeeded=()):
    """Whether some of the members can join the running ones so that the gang has its minimum."""
    present = [*(member for member, _, _ in running), *succeeded]

    def extend(spots, rest):
        if not keeps_rules(root, spots):
            return False
        if not rest:
            return has_neighbours(spots)
        return any(
            extend([*spots, (rest[0], machine, cards)], rest[1:])
            for machine in machines
            for cards in itertools.combinations(range(machine.cards), rest[0].cards)
        )

    def is_enough(chosen):
        started = (each for each in root.walk() if any(map(each.holds, chosen)))
        return all(each.is_met([*present, *chosen]) for each in (root, *started))

    subsets = (c for n in range(len(members) + 1) for c in itertools.combinations(members, n))
    return any(is_enough(chosen) and extend(list(running), chosen) for chosen in subsets)


def spots_of(allocations, machines, members):
    machine, member = {m.name: m for m in machines}, {m.name: m for m in members}
    return [
        (member[e.task.name], machine[e.node], [int(g.device_id[-1]) for g in e.devices])
        for e in allocations
    ]
