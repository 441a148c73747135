"""The real core, with volumes and storage pools."""

from schedsvc.codec.volumes import read_storage_pool, read_volume
from schedsvc.core.facts import definitions
from schedsvc.model.base import DEFAULT
from schedsvc.model.volume import StoragePool
from schedsvc.v1.volume_pb2 import Volume
from tests.planning.support import World


class StorageWorld(World):
    def put(self, *messages):
        records = [
            (read_volume if isinstance(each, Volume) else read_storage_pool)(each)
            for each in messages
        ]
        self.write(lambda draft: definitions.put_all(draft, records, DEFAULT))

    def remove_pools(self, *names):
        self.write(lambda draft: definitions.remove_all(draft, StoragePool, names, DEFAULT))

    def nodes(self, *states):
        return {each.task.name: each.node for each in self.allocations(*states)}

    def pools(self):
        """By volume, as the live allocations have them."""
        return {b.volume: b.pool for each in self.allocations() for b in each.volumes}

    def why_not(self, work):
        (unplaced,) = self.schedule(work).unplaced
        return unplaced.reason.message
