"""Compiles and runs selectors."""

import json
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel

from schedsvc.model.base import Amounts
from schedsvc.model.device import Attribute
from schedsvc.model.memo import memo
from schedsvc.placement.devices.cel import library, values
from schedsvc.placement.devices.cel.cost import MAX_COST, USUAL_SIZE, Estimator
from schedsvc.placement.devices.cel.rewrite import rewritten

_MAX_MESSAGE = 300
_INDEX_LITERAL = re.compile(r"""\[\s*["']([^"']*)["']\s*\]""")
_DOMAIN_LITERAL = re.compile(r"""["']([\w.-]+)(?=["'])""")
_LOOKUP_BY_VARIABLE = re.compile(r"""\[\s*[A-Za-z_(]""")
_STATUS = re.compile(r"^[A-Z_]+: (ERROR: )?(<input>:)?|\s*\[[A-Z_]+\]$")
_TOO_COSTLY = "it could exceed the cost limit"


_EXTENSIONS = ("bindings", "optional", "strings", "lists", "sets", "two-var-comprehensions")


@cache
def _environment(checks: bool) -> cel.Env:
    """One compiles and another runs, since each lacks something that the other has built in."""

    def by_domain(value: cel.Type) -> cel.Type:
        return cel.Type.Map(cel.Type.STRING, cel.Type.Map(cel.Type.STRING, value))

    config: dict[str, object] = {"extensions": [{"name": name} for name in _EXTENSIONS]}
    if checks:
        config["stdlib"] = {"exclude_functions": [{"name": name} for name in library.COMPARISONS]}
    return cel.NewEnv(
        config=cel.NewEnvConfigFromYaml(json.dumps(config)),
        variables={
            "entire": cel.Type.Map(cel.Type.STRING, cel.Type.DYN),
            "device.driver": cel.Type.STRING,
            "device.allowMultipleAllocations": cel.Type.BOOL,
            "device.attributes": by_domain(cel.Type.DYN),
            "device.capacity": by_domain(cel.Type.BYTES),
            "lookup.attributes": by_domain(cel.Type.DYN),
            "lookup.capacity": by_domain(cel.Type.BYTES),
        },
        functions=[
            *library.functions(),
            *(library.comparisons() if checks else [library.map_insertion()]),
        ],
    )


class Program:
    """A compiled selector."""

    def __init__(self, text: str, tree: bytes) -> None:
        self._expression, self._needs_entire = (
            _environment(False).deserialize(tree),
            "entire" in text,
        )
        self._domains = set(_INDEX_LITERAL.findall(text))
        # A variable that indexes may hold any text of the selector.
        self._other_domains = set(
            _DOMAIN_LITERAL.findall(text) if _LOOKUP_BY_VARIABLE.search(text) else ()
        )
        self.cost = lru_cache(maxsize=16)(Estimator(tree).cost)
        self.nbytes = 3000 + 10 * len(tree)
        """As measured. Nearly all of it is in the runtime's own memory."""

    def run(
        self,
        driver: str,
        attributes: tuple[Attribute, ...],
        capacities: Amounts,
        consumable: bool = False,
    ) -> bool | str:
        texts = [driver, *(name for name, _ in capacities)]
        texts += [text for each in attributes for text in (each.name, str(each.value))]
        size = max(len(attributes), len(capacities), *map(len, texts))
        if size > USUAL_SIZE and self.cost(1 << size.bit_length()) > MAX_COST:
            return _TOO_COSTLY
        facts = _by_domain(driver, [(each.name, _value_of(each)) for each in attributes])
        amounts = _by_domain(driver, [(name, values.whole_quantity(n)) for name, n in capacities])
        blank: dict[str, Any] = {domain: {} for domain in (driver, *self._domains)}
        domains = (*blank, *self._other_domains, *facts, *amounts)
        padding: dict[str, Any] = {domain: {} for domain in domains}
        data: dict[str, object] = {
            "device.driver": driver,
            "device.attributes": facts,
            "device.capacity": amounts,
            "lookup.attributes": padding | facts,
            "lookup.capacity": padding | amounts,
            "device.allowMultipleAllocations": consumable,
        }
        if self._needs_entire:
            fields = {"driver": driver, "allowMultipleAllocations": consumable}
            data["entire"] = {**fields, "attributes": blank | facts, "capacity": blank | amounts}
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
    text = rewritten(text)
    try:
        expression = _environment(True).compile(text)
    except RuntimeError as error:
        return _message(error)
    if expression.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
        return f"it gives {expression.return_type().name().lower()}, not bool"
    program = Program(text, expression.serialize())
    return _TOO_COSTLY if program.cost(USUAL_SIZE) > MAX_COST else program
