"""Compiles and runs selectors."""

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

from schedsvc.model.base import Amounts
from schedsvc.model.device import Attribute
from schedsvc.model.memo import memo
from schedsvc.placement.devices.cel import values
from schedsvc.placement.devices.cel.cost import MAX_COST, USUAL_SIZE, Estimator

_MAX_MESSAGE = 300
_INDEX_LITERAL = re.compile(r"""\[\s*["']([^"']*)["']\s*\]""")
_TEXT_OR_LOOKUP = re.compile(
    r"""//.*|[rR]"[^"]*"|[rR]'[^']*'|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    r"|(?<![\w.])device(?=(\.attributes|\.capacity)\s*\[(?!\?))"
)
_STATUS = re.compile(r"^[A-Z_]+: (ERROR: )?(<input>:)?|\s*\[[A-Z_]+\]$")
_TOO_COSTLY = "it could exceed the cost limit"


def _functions() -> list[cel.FunctionDecl]:
    text, value, flag, integer = cel.Type.STRING, cel.Type.BYTES, cel.Type.BOOL, cel.Type.INT
    free: list[tuple[str, cel.Type, list[cel.Type], Callable[..., Any]]] = [
        ("quantity", value, [text], values.quantity),
        ("isQuantity", flag, [text], values.is_quantity),
        ("semver", value, [text], values.semver),
        ("semver", value, [text, flag], values.semver),
        ("isSemver", flag, [text], values.is_semver),
        ("isSemver", flag, [text, flag], values.is_semver),
        ("sign", integer, [value], values.sign),
    ]
    members: list[tuple[str, cel.Type, list[cel.Type], Callable[..., Any]]] = [
        ("compareTo", integer, [value, value], values.compare),
        ("isGreaterThan", flag, [value, value], lambda a, b: values.compare(a, b) > 0),
        ("isLessThan", flag, [value, value], lambda a, b: values.compare(a, b) < 0),
        ("add", value, [value, value], values.add),
        ("add", value, [value, integer], values.add),
        ("sub", value, [value, value], values.subtract),
        ("sub", value, [value, integer], values.subtract),
        ("sign", integer, [value], values.sign),
        ("isInteger", flag, [value], values.is_integer),
        ("asInteger", integer, [value], values.as_integer),
        ("asApproximateFloat", cel.Type.DOUBLE, [value], values.as_float),
        ("major", integer, [value], partial(values.version_part, 0)),
        ("minor", integer, [value], partial(values.version_part, 1)),
        ("patch", integer, [value], partial(values.version_part, 2)),
    ]
    overloads: dict[str, list[cel.Overload]] = {}
    for at, (name, result, parameters, run) in enumerate(free + members):
        overload = cel.Overload(f"{name}_{at}", result, parameters, at >= len(free), run)
        overloads.setdefault(name, []).append(overload)
    return [cel.FunctionDecl(name, each) for name, each in overloads.items()]


@cache
def _environment() -> cel.Env:
    def by_domain(value: cel.Type) -> cel.Type:
        return cel.Type.Map(cel.Type.STRING, cel.Type.Map(cel.Type.STRING, value))

    # Each field is a variable of its own, so that a misspelt one does not compile.
    return cel.NewEnv(
        variables={
            "device.driver": cel.Type.STRING,
            "device.attributes": by_domain(cel.Type.DYN),
            "device.capacity": by_domain(cel.Type.BYTES),
            "lookup.attributes": by_domain(cel.Type.DYN),
            "lookup.capacity": by_domain(cel.Type.BYTES),
        },
        extensions=[
            ext_bindings.ExtBindings(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=_functions(),
    )


class Program:
    def __init__(self, text: str, expression: cel.Expression) -> None:
        self._expression = expression
        self._domains = set(_INDEX_LITERAL.findall(text))
        tree = expression.serialize()
        self.cost = lru_cache(maxsize=16)(Estimator(tree).cost)
        self.nbytes = 3000 + 10 * len(tree)
        """As measured. Nearly all of it is in the runtime's own memory."""

    def run(
        self, driver: str, attributes: tuple[Attribute, ...], capacities: Amounts
    ) -> bool | str:
        texts = [driver, *(name for name, _ in capacities)]
        texts += [text for each in attributes for text in (each.name, str(each.value))]
        size = max(len(attributes), len(capacities), *map(len, texts))
        if size > USUAL_SIZE and self.cost(1 << size.bit_length()) > MAX_COST:
            return _TOO_COSTLY
        facts = _by_domain(driver, [(each.name, _value_of(each)) for each in attributes])
        amounts = _by_domain(driver, [(name, values.whole_quantity(n)) for name, n in capacities])
        blank: dict[str, Any] = {domain: {} for domain in (driver, *self._domains)}
        data = {
            "device.driver": driver,
            "device.attributes": facts,
            "device.capacity": amounts,
            "lookup.attributes": blank | facts,
            "lookup.capacity": blank | amounts,
        }
        try:
            result = self._expression.eval(data=data)
        except RuntimeError as error:
            return _message(error)
        if result.type() == cel.Type.BOOL:
            return bool(result.value())
        if result.type() == cel.Type.ERROR:
            return _message(result.value())
        return f"it gives {result.type().name().lower()}, not bool"


def _value_of(attribute: Attribute) -> object:
    value = attribute.value
    return values.version_attribute(str(value)) if attribute.is_version else value


def _by_domain(driver: str, entries: Iterable[tuple[str, object]]) -> dict[str, dict[str, object]]:
    domains: dict[str, dict[str, object]] = {}
    for full_name, value in entries:
        domain, name = full_name.split("/", 1) if "/" in full_name else (driver, full_name)
        domains.setdefault(domain, {})[name] = value
    return domains


def _message(error: object) -> str:
    return _STATUS.sub("", str(error).partition("\n")[0])[:_MAX_MESSAGE] or "it failed"


@memo(48, lambda program: len(program) if isinstance(program, str) else program.nbytes)
def compile_selector(text: str) -> Program | str:
    """The program, or what is wrong with the text."""
    # Indexing by an unknown domain gives an empty map, although `in` does not find that domain.
    # The runtime has no such map, so indexing goes to a padded twin, whose name is as long.
    padded = _TEXT_OR_LOOKUP.sub(lambda match: "lookup" if match[1] else match[0], text)
    try:
        expression = _environment().compile(padded)
    except RuntimeError as error:
        return _message(error)
    if expression.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
        return f"it gives {expression.return_type().name().lower()}, not bool"
    program = Program(text, expression)
    return _TOO_COSTLY if program.cost(USUAL_SIZE) > MAX_COST else program
