"""A short tour: a small GPU fleet, one cycle, a commit, and a conflict refused with its reason."""

from collections.abc import Iterator
from typing import NamedTuple

from schedsvc.v1.allocation_pb2 import Placement
from schedsvc.v1.task_pb2 import Task
from schedsvc_client import Client, node, place, task
from schedsvc_tools.errors import ToolError
from schedsvc_tools.sandbox import register_fleet


class Step(NamedTuple):
    title: str
    lines: list[str]


def run_demo(client: Client) -> Iterator[Step]:
    fleet = [
        node("demo-a100", cpu=64, memory="512Gi", gpus=8, gpu_model="A100", gpu_memory="80Gi"),
        node("demo-t4", cpu=16, memory="64Gi", gpus=2, gpu_model="T4", gpu_memory="16Gi"),
        node("demo-cpu", cpu=32, memory="128Gi"),
    ]
    confinement = register_fleet(client, "demo", fleet)
    names = [each.name for each in fleet]

    def confined(built: Task) -> Task:
        built.spec.MergeFrom(confinement)
        return built

    yield Step("Register a fleet", ["demo-a100: 8 A100s", "demo-t4: 2 T4s", "demo-cpu: no GPU"])

    train, rival = (confined(task(n, cpu=16, memory="64Gi", gpus=6)) for n in ("train", "rival"))
    with client.cycle(train) as cycle:
        verdict = cycle.filter(names, max_fits=1, max_rejections=len(names))
    if not verdict.fits:
        raise ToolError(f"the demo's task fits nowhere: {verdict.summary.message}")
    chosen = verdict.fits[0].node
    yield Step(
        "PreFilter and Filter: where can a task with 6 GPUs run?",
        [f"{name}: fits" for name in verdict.feasible]
        + [f"{each.node}: {each.rejection.message}" for each in verdict.rejections],
    )

    for title, contender in (
        ("SubmitPlan: commit it", train),
        ("A conflict: a rival scheduler saw the same free GPUs, and submits second", rival),
    ):
        reply = client.submit_plan(place(contender, chosen), based_on=verdict.revision)
        refusals = [
            f"{contender.name} refused ({each.rejection.code}): {each.rejection.message}"
            for each in reply.rejected
        ]
        yield Step(title, [*map(_describe, reply.placements), *refusals])

    halves = [confined(task(f"serve-{i}", cpu=2, gpus=0.5, gpu_models="T4")) for i in range(2)]
    yield Step(
        "Schedule: let the service place two tasks of half a T4",
        [_describe(placement) for placement in client.schedule(halves).placements],
    )

    if drift := client.audit().drift:
        raise ToolError(f"the audit found drift: {drift[0]}")
    yield Step("Audit", ["no drift: every total equals its recount"])


def _describe(placement: Placement) -> str:
    devices = ", ".join(grant.device_id for grant in placement.devices)
    return f"{placement.name} placed on {placement.node}: {devices}"
