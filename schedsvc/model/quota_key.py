"""The keys of queues' quotas and limits.

Use is counted under base names: a resource, a driver, or a driver with a device model. A whole
H100 counts under both `nvidia.com/gpu` and `nvidia.com/gpu:H100`. A key sums base names:

    cpu                                   a resource
    nvidia.com/gpu                        a driver's devices
    nvidia.com/gpu:H100                   those of one model
    nvidia.com/gpu+gpu.nvidia.com         several drivers' devices
    nvidia.com/gpu+gpu.nvidia.com:H100    those of one model
    nvidia.com/gpu:H100+gpu.nvidia.com:NVIDIA H100    a model for each driver

A resource or driver may have any printable name, so no separator is free. A key therefore always
counts what bears that very name too, such as Slurm's resource `gres/gpu:a100`.
"""

import re
from collections.abc import Mapping, Sequence

from schedsvc.model.base import Amounts
from schedsvc.model.device import DeviceGrant, DeviceKey, DeviceUse, peak_use
from schedsvc.model.memo import memo

_NEXT_DRIVER = re.compile(r"\+(?=[^+:]+:)")
"""Any other plus after a colon belongs to the model, as in the MIG profile `1g.10gb+me`."""


@memo()
def model_key(driver: str, model: str) -> str:
    return f"{driver}:{model}"


def device_names(driver: str, model: str) -> tuple[str, ...]:
    """The base names under which a device counts."""
    return (driver, model_key(driver, model)) if model else (driver,)


def driver_of(name: str) -> str:
    """The driver of a base name that counts devices."""
    return name.partition(":")[0]


def is_model(name: str, supply: Mapping[str, int]) -> bool:
    """`supply` is of devices. It tells a model from a resource with a colon in its name."""
    return name in supply and driver_of(name) != name and driver_of(name) in supply


@memo()
def parts_of(key: str) -> tuple[str, ...]:
    """The base names that a key sums, the key itself last. No device counts under two of them."""
    drivers, colon, models = key.partition(":")
    if "" in (names := drivers.split("+")):
        return (key,)
    if colon:
        model, *others = _NEXT_DRIVER.split(models)
        names = [*(model_key(driver, model) for driver in names), *others]
    return tuple(dict.fromkeys((*names, key)))


def amount_of(key: str, amounts: Mapping[str, int]) -> int:
    """What a key counts of amounts that are kept by base name."""
    if "+" not in key:
        return amounts.get(key, 0)
    return sum(amounts.get(part, 0) for part in parts_of(key))


@memo()
def includes(key: str, other: str) -> bool:
    """Whether a key counts every device that another key, or a base name, does."""
    own = parts_of(key)
    return all(part in own or driver_of(part) in own for part in parts_of(other)[:-1] or (other,))


def amount_outside(key: str, quota: Amounts, amounts: Mapping[str, int]) -> int:
    """What a key counts of amounts by base name, less the part that a quota's keys count too."""

    def is_named(name: str) -> bool:
        return any(includes(own, name) for own, _ in quota)

    total = 0
    for part in parts_of(key):
        if part in amounts and not is_named(part):
            models = (name for name in amounts if name != part and driver_of(name) == part)
            total += amounts[part] - sum(amounts[name] for name in models if is_named(name))
    return total


def promised(key: str, quota: Amounts) -> int:
    """How much of what a key counts a quota guarantees: the sum of its widest keys within it."""
    widest: dict[str, int] = {}
    for own, amount in quota:
        if includes(key, own) and not any(includes(other, own) for other in widest):
            widest = {other: n for other, n in widest.items() if not includes(own, other)}
            widest[own] = amount
    return sum(widest.values())


def device_amounts(
    grants: Sequence[DeviceGrant], uses: Mapping[DeviceKey, DeviceUse] | None = None
) -> Amounts:
    """What a queue pays for these grants, by base name. A name may come more than once.

    `uses` is the grants' `peak_use`, if the caller has it.
    """
    models = {grant.key: grant.model for grant in grants}
    amounts = []
    for key, use in (peak_use(grants) if uses is None else uses).items():
        amounts.append((key[0], use.quota_milli))
        if model := models[key]:
            amounts.append((model_key(key[0], model), use.quota_milli))
    return tuple(amounts)
