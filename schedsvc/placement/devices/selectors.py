"""CEL selectors. The runtime is large, so it is loaded only when the first selector is seen."""

from schedsvc.model.base import Amounts
from schedsvc.model.device import Attribute, Device
from schedsvc.model.memo import memo


def selector_problem(expression: str) -> str | None:
    """Why a CEL selector does not compile, if it does not."""
    from schedsvc.placement.devices.cel.runtime import compile_selector

    program = compile_selector(expression)
    return program if isinstance(program, str) else None


def evaluate(expression: str, driver: str, device: Device) -> bool | str:
    """Whether a device passes a selector, or the text of its error."""
    return _evaluate(expression, driver, device.attributes, device.capacities, device.consumable)


@memo(16)
def _evaluate(
    expression: str,
    driver: str,
    attributes: tuple[Attribute, ...],
    capacities: Amounts,
    consumable: bool,
) -> bool | str:
    from schedsvc.placement.devices.cel.runtime import compile_selector

    program = compile_selector(expression)
    return (
        program
        if isinstance(program, str)
        else program.run(driver, attributes, capacities, consumable)
    )
