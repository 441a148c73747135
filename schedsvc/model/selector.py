"""Tests of labels."""

import enum
import re
from collections.abc import Mapping

from schedsvc.model.base import Value

_INTEGER = re.compile(r"[+-]?0*[0-9]{1,19}")


class Operator(enum.IntEnum):
    """How a requirement compares a label with its values."""

    IN = 1
    NOT_IN = 2
    EXISTS = 3
    DOES_NOT_EXIST = 4
    GREATER_THAN = 5
    LESS_THAN = 6


def parse_integer(text: str) -> int | None:
    """A decimal int64. Stricter than `int`, which also takes "1_0" and " 1"."""
    if len(text) < 100 and _INTEGER.fullmatch(text) and -(2**63) <= (number := int(text)) < 2**63:
        return number
    return None


class Requirement(Value, frozen=True, order=True):
    """A test of one label."""

    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value passes. None is a missing label."""
        match self.operator:
            case Operator.IN:
                return value in self.values
            case Operator.NOT_IN:
                return value not in self.values
            case Operator.EXISTS:
                return value is not None
            case Operator.DOES_NOT_EXIST:
                return value is None
        number, bound = parse_integer(value or ""), parse_integer(self.values[0])
        if number is None or bound is None:
            return False
        return number > bound if self.operator is Operator.GREATER_THAN else number < bound


class Selector(Value, frozen=True, cache_hash=True):
    """Matches labels that pass every requirement; with none, it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(each.accepts(labels.get(each.key)) for each in self.requirements)

    def anchors(self) -> tuple[tuple[str, str], ...] | None:
        """Labels to look matches up by: every match has one of them. None if no such set exists."""
        for each in self.requirements:
            if each.operator is Operator.IN:
                return tuple((each.key, value) for value in each.values)
        return None
