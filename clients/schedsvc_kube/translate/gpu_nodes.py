"""A node's NVIDIA GPUs, from HAMi's registration or from the plain device plugin's count."""

import re
from collections.abc import Iterator, Mapping

import msgspec

from schedsvc.v1.device_pb2 import Device, DeviceList
from schedsvc_kube.errors import ManifestError, shown, within
from schedsvc_kube.objects import Node
from schedsvc_kube.objects.base import Int32
from schedsvc_kube.translate import hami_mig

GPU = "nvidia.com/gpu"
MIB = 2**20
REGISTRATION = "hami.io/node-nvidia-register"
LINK_SCORES = "hami.io/node-nvidia-score"
CORDON = "hami.io/device-cordon"
# The plain plugin gives only a count, so its GPUs get this model, no memory and one slot.
UNSHARED_MODEL = "unshared"
MAX_GPUS = 1024
STATIC_MIG = re.compile(
    r"nvidia\.com/mig-(?P<profile>(?P<slices>[0-9]{1,2})(c\.[0-9]+)?g\.[0-9]+gb[-.a-z]*)"
)

_LEGACY_FIELDS = ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode")


class _Card(msgspec.Struct):
    """HAMi omits zero values."""

    id: str
    count: Int32 = 0
    devmem: Int32 = 0
    devcore: Int32 = 0
    type: str = ""
    numa: Int32 = 0
    health: bool = False
    mode: str = ""
    mig_profiles: tuple[hami_mig.Profile, ...] = msgspec.field(default=(), name="migProfiles")


class _Links(msgspec.Struct):
    uuid: str = ""
    score: dict[str, Int32] = {}


def has_hami(node: Node) -> bool:
    return bool(node.metadata.annotations.get(REGISTRATION, "").strip())


def gpus_of(node: Node, resources: Mapping[str, int], notes: list[str]) -> DeviceList:
    """`resources` are those that the node advertises."""
    found = DeviceList(driver=GPU, devices=_static_instances(node, resources))
    if has_hami(node):
        _add_hami_gpus(found, node, resources.get(GPU), notes)
    else:
        found.devices.extend(_unshared_gpus(resources.get(GPU, 0)))
        found.anonymous = bool(found.devices)
    return found


def _static_instances(node: Node, resources: Mapping[str, int]) -> Iterator[Device]:
    """The MIG instances that the plain plugin counts by profile, under its mixed strategy."""
    per_card = 4 if "A30" in node.metadata.labels.get("nvidia.com/gpu.product", "") else 7
    for name, count in sorted(resources.items()):
        if match := STATIC_MIG.fullmatch(name):
            _check_count(name, count)
            # Never a whole card, which a pod that asks for nvidia.com/gpu would get.
            part = min(max(int(match["slices"]), 1) * (1000 // per_card), 999)
            for index in range(count):
                yield Device(
                    id=f"mig-{match['profile']}-{index}",
                    model=UNSHARED_MODEL,
                    profile=match["profile"],
                    card_milli=part,
                )


def _add_hami_gpus(out: DeviceList, node: Node, advertised: int | None, notes: list[str]) -> None:
    annotations = node.metadata.annotations
    with within(f"metadata.annotations.{REGISTRATION}"):
        cards = _cards(annotations[REGISTRATION].strip())
    with within(f"metadata.annotations.{LINK_SCORES}"):
        links = {each.uuid: each.score for each in _links(annotations.get(LINK_SCORES, ""))}
    by_template = {card.id for card in cards if card.mode == "mig" and not card.mig_profiles}
    if by_template:
        notes.append(f"{node.title}: GPUs in MIG mode that list no profiles take no new pods")
    known = {card.id for card in cards}
    closed = {each.strip() for each in annotations.get(CORDON, "").split(",")}
    # A card in remote mode is served over the network, to other nodes' pods.
    closed |= by_template | {card.id for card in cards if card.mode == "remote"}
    for card in cards:
        device = Device(
            id=card.id,
            model=card.type,
            memory_bytes=card.devmem * MIB,
            compute_milli=card.devcore * 10,
            share_slots=max(card.count, 1),
            # The annotation outlives a device plugin that has died. The count does not.
            unhealthy=not card.health or not card.count or card.id in closed or advertised == 0,
            numa_node=card.numa if card.numa >= 0 else None,
            link_scores={
                other: score
                for other, score in links.get(card.id, {}).items()
                if other in known and other != card.id
            },
        )
        if card.mode == "mig" and card.mig_profiles:
            with within(f"metadata.annotations.{REGISTRATION}"):
                hami_mig.add_instances(out, device, card.mig_profiles)
        else:
            out.devices.append(device)


def _check_count(name: str, count: int) -> None:
    if count > MAX_GPUS:
        raise ManifestError(f"status.allocatable.{name}: {count} is above the limit of {MAX_GPUS}")


def _unshared_gpus(count: int) -> list[Device]:
    _check_count(GPU, count)
    return [
        Device(id=f"gpu-{index}", model=UNSHARED_MODEL, share_slots=1) for index in range(count)
    ]


def _cards(text: str) -> list[_Card]:
    try:
        if text.startswith(("[", "{", "null")):
            cards = msgspec.json.decode(text, type=list[_Card] | None) or []
        else:
            entries = filter(None, map(str.strip, text.split(":")))
            cards = [msgspec.convert(_legacy(entry), _Card, strict=False) for entry in entries]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ManifestError(str(error)) from None
    if len({card.id for card in cards} - {""}) < len(cards):
        raise ManifestError("each device needs an id of its own")
    if any(min(card.count, card.devmem, card.devcore) < 0 for card in cards):
        raise ManifestError("count, devmem and devcore cannot be negative")
    return cards


def _legacy(entry: str) -> dict[str, str]:
    values = [value.strip() for value in entry.split(",")]
    if len(values) not in (7, 9):
        raise ManifestError(
            f"expected uuid,count,memMiB,cores,type,numa,health[,index,mode], not {shown(entry)}"
        )
    return dict(zip(_LEGACY_FIELDS, values, strict=False))


def _links(text: str) -> list[_Links]:
    try:
        return msgspec.json.decode(text or "null", type=list[_Links] | None) or []
    except (msgspec.DecodeError, RecursionError) as error:
        raise ManifestError(str(error)) from None
