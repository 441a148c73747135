"""What really runs where. It knows only what managers launch, and nothing of the service."""

from collections import Counter


class Machines:
    def __init__(self):
        self.nodes = {}
        self.running = {}
        """Allocations as they were launched, by id."""
        self.launches = 0

    def launch(self, allocation):
        """A launch on a machine that has died comes to nothing."""
        if allocation.node not in self.nodes:
            return False
        self.running[allocation.id] = allocation
        self.launches += 1
        self._check_room(self.nodes[allocation.node])
        return True

    def kill(self, name):
        del self.nodes[name]
        for each in [each for each in self.running.values() if each.node == name]:
            del self.running[each.id]

    def _check_room(self, node):
        used, cards, claimed = Counter(), Counter(), set()
        for each in self.running.values():
            if each.node == node.name:
                used.update(each.task.spec.resources)
                for grant in each.devices:
                    if not grant.claim or (grant.claim, grant.device_id) not in claimed:
                        cards[grant.device_id] += 1000 if grant.exclusive else grant.compute_milli
                    claimed.add((grant.claim, grant.device_id))
        for name, amount in used.items():
            assert amount <= node.resources[name], f"{name} of {node.name} is double-booked"
        for card, milli in cards.items():
            assert milli <= 1000, f"{card} of {node.name} is double-booked"
