"""The rules of room, written the slow and obvious way, to hold the service against."""

from dataclasses import dataclass, field

from tests.core.support import ASSIGNED, RUNNING, STOPPING, WAITING


@dataclass(frozen=True)
class Need:
    cpu: int
    gpus: int
    share: int
    """Thousandths of each GPU, or 0 for all of it."""
    port: bool
    shy: bool
    """It shares its zone with no other shy task."""


@dataclass
class Machine:
    cpu: int
    gpus: int
    zone: str
    cordoned: bool = False


@dataclass
class Work:
    name: str
    node: str
    need: Need
    cards: frozenset
    state: int
    acknowledged: bool = False
    evicted_for: str | None = None


@dataclass
class Model:
    nodes: dict = field(default_factory=dict)
    work: dict = field(default_factory=dict)

    def _views(self, waiting, without):
        """The sets of work that a newcomer must fit beside."""
        others = [each for each in self.work.values() if each is not without]
        later = [each for each in others if each.state != STOPPING]
        return [later] if waiting else [later, [each for each in others if each.state != WAITING]]

    def free_cards(self, need, node, waiting=False, without=None):
        cards = {f"gpu-{index}" for index in range(self.nodes[node].gpus)}
        free = set(cards)
        for view in self._views(waiting, without):
            here = [each for each in view if each.node == node]
            if any(each.cards - cards for each in here):
                return set()
            for card in cards:
                taken = sum(each.need.share or 1000 for each in here if card in each.cards)
                if taken + (need.share or 1000) > 1000:
                    free.discard(card)
        return free

    def fits(self, need, node, cards=None, waiting=False, without=None):
        machine = self.nodes.get(node)
        if machine is None or machine.cordoned:
            return False
        for view in self._views(waiting, without):
            here = [each for each in view if each.node == node]
            near = [each for each in view if self.nodes[each.node].zone == machine.zone]
            if need.cpu and sum(each.need.cpu for each in here) + need.cpu > machine.cpu:
                return False
            if need.port and any(each.need.port for each in here):
                return False
            if need.shy and any(each.need.shy for each in near):
                return False
        free = self.free_cards(need, node, waiting, without)
        return len(free) >= need.gpus and (cards is None or cards <= free)

    def name_is_free(self, name, without=None):
        holders = [each for each in self.work.values() if each.state != STOPPING]
        return all(each.name != name or each is without for each in holders)

    def keeps_room(self, work, waiting):
        fits = self.fits(work.need, work.node, work.cards, waiting, without=work)
        return fits and self.name_is_free(work.name, without=work)

    def stop(self, identifier, evicted_for=None):
        work = self.work[identifier]
        if work.state == WAITING:
            del self.work[identifier]
        elif work.state != STOPPING:
            work.state, work.evicted_for = STOPPING, evicted_for
        elif evicted_for is None:
            work.evicted_for = None

    def report(self, identifier, event):
        work = self.work[identifier]
        if event == "running":
            work.acknowledged = True
            work.state = STOPPING if work.state == STOPPING else RUNNING
        elif event == "exited" or (event == "declined" and not work.acknowledged):
            del self.work[identifier]
        elif event == "eviction_refused" and work.evicted_for is not None:
            heir = self.work.get(work.evicted_for)
            if heir and heir.state == WAITING:
                del self.work[work.evicted_for]
            work.state, work.evicted_for = RUNNING if work.acknowledged else ASSIGNED, None
            for key, other in list(self.work.items()):
                successor = other.name == work.name and other is not work
                if successor and other.state in (WAITING, ASSIGNED):
                    self.stop(key)
