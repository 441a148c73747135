"""VolumeService, and volumes in the other calls."""

import pytest

from schedsvc.v1.cluster_service_pb2 import KIND_STORAGE_POOL, KIND_VOLUME
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.scheduler_service_pb2 import Definitions
from schedsvc.v1.volume_pb2 import StoragePool, Volume
from schedsvc_client import (
    InvalidArgumentError,
    PermissionDeniedError,
    node,
    storage_pool,
    task,
    volume,
)

DATA = volume(
    "data",
    namespace="default",
    size="1Gi",
    storage_class="fast",
    node_selector={"zone": "east"},
    access="one_task",
    driver="csi",
    handle="h",
)
POOL = storage_pool("vg", storage_class="fast", nodes="a", free="9Gi", max_volume=2**30)
NODE = node("a", labels={"zone": "east"}, volume_limits={"csi": 1})


def test_records_read_back_as_they_were_put_and_can_be_removed(client):
    client.put_volumes([DATA, volume("other", namespace="team", size=0)])
    client.put_storage_pools(POOL)
    client.register_nodes(NODE)
    assert client.list_volumes(namespace="default") == [DATA]
    assert client.list_volumes(namespace="team")[0].HasField("request")
    assert client.list_storage_pools() == [POOL]
    assert client.get_node("a").node.volume_limits == {"csi": 1}
    client.remove_volumes(NamespacedName(name="data"))
    client.remove_storage_pools("vg")
    assert ([each.name for each in client.list_volumes()], client.list_storage_pools()) == (
        ["other"],
        [],
    )


def test_a_placement_and_its_allocation_name_the_pool(client):
    client.sync(nodes=NODE, volumes=DATA, storage_pools=POOL)
    (placement,) = client.schedule(task("db", volumes=["data"])).placements
    (allocation,) = client.list_allocations()
    assert [(each.volume, each.storage_pool) for each in placement.volumes] == [("data", "vg")]
    assert (allocation.volumes, allocation.task.spec.volumes) == (placement.volumes, ["data"])


def test_a_sync_removes_what_it_leaves_out_and_a_watch_shows_the_rest(client):
    client.sync(volumes=[DATA, volume("old")], storage_pools=[POOL, storage_pool("old")])
    reply = client.sync(volumes=DATA, storage_pools=POOL)
    removed = {each.kind: list(each.removed) for each in reply.differences}
    assert removed == {KIND_VOLUME: ["default/old"], KIND_STORAGE_POOL: ["old"]}
    with client.watch(initial_state=True, kinds=[KIND_VOLUME, KIND_STORAGE_POOL]) as watch:
        events = watch.events()
        assert (next(events).storage_pool, next(events).volume) == (POOL, DATA)


def test_supposed_storage_serves_one_question_only(client):
    client.register_nodes(NODE)
    db, supposed = task("db", volumes=["data"]), Definitions(volumes=[DATA], storage_pools=[POOL])
    assert client.simulate(db, supposed=supposed).placements[0].node == "a"
    with client.cycle(db, supposed=supposed) as cycle:
        assert cycle.filter().feasible == ["a"]
    assert client.simulate(db).unplaced[0].reason.cause.code == "volume_not_found"


def test_a_volume_belongs_to_its_manager(server):
    server.client(manager="one").put_volumes(DATA)
    with pytest.raises(PermissionDeniedError):
        server.client(manager="two").remove_volumes(NamespacedName(name="data"))


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (Volume(), "volumes[0].name"),
        (Volume(name="v", access=7), "volumes[0].access"),
        (Volume(name="v", handle="h"), "volumes[0].handle"),
        (Volume(name="v", request={"size_bytes": -1}), "volumes[0].request.size_bytes"),
        (StoragePool(name="p", free_bytes=-1), "storage_pools[0].free_bytes"),
        (node("n", volume_limits={"csi": -1}), "nodes[0].volume_limits['csi']"),
    ],
)
def test_a_bad_record_is_refused_by_its_field(client, record, field):
    with pytest.raises(InvalidArgumentError) as refusal:
        client.sync(**{field.partition("[")[0]: record})
    assert refusal.value.field == field
