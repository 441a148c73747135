"""What all objects share: metadata and selectors."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar

import msgspec
from msgspec import field

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

_DECIMAL = re.compile(r"[-+]?[0-9]{1,63}")


class Part(msgspec.Struct, rename="camel", gc=False):
    """A part of an object. Parts form trees, so the garbage collector need not track them."""

    # The other fields that Kubernetes has here, separated by spaces. Any field beyond those might
    # be a constraint, and is named to the user. None means that no other field could be one.
    irrelevant: ClassVar[str | None] = ""


class Owner(Part):
    irrelevant = None
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False
    api_version: str = ""


class Metadata(Part):
    irrelevant = "selfLink deletionGracePeriodSeconds managedFields clusterName"
    name: str = ""
    generate_name: str = ""
    namespace: str = "default"
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[Owner, ...] = ()
    creation_timestamp: str = ""
    generation: Int64 = 0


class Object(Part):
    irrelevant = "apiVersion kind spec status"
    namespaced: ClassVar[bool] = False
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def key(self) -> str:
        """Unique among the objects of its kind."""
        metadata = self.metadata
        return f"{metadata.namespace}/{metadata.name}" if self.namespaced else metadata.name

    @property
    def title(self) -> str:
        return f"{type(self).__name__} {self.key}"

    @property
    def admitted(self) -> bool:
        """Whether it has been through an API server, which has then applied its defaults."""
        return bool(self.metadata.uid)

    @property
    def owner(self) -> Owner | None:
        """The controller that made it."""
        for each in self.metadata.owner_references:
            if each.controller:
                return each
        return None

    def says_the_same_as(self, other: "Object") -> bool:
        """Whether two versions of it differ in no more than their status."""
        one, two = self.metadata, other.metadata
        return (
            (one.uid, one.labels, one.annotations) == (two.uid, two.labels, two.annotations)
            and one.owner_references == two.owner_references
            and getattr(self, "spec", None) == getattr(other, "spec", None)
        )


class Expression(Part):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        if self.operator in ("Gt", "Lt"):
            numbers = (labels.get(self.key, ""), *self.values)
            if len(numbers) != 2 or not all(map(_DECIMAL.fullmatch, numbers)):
                return False
            difference = int(numbers[0]) - int(numbers[1])
            return difference > 0 if self.operator == "Gt" else difference < 0
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found is (self.operator in ("In", "Exists"))


class LabelSelector(Part):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            each.holds(labels) for each in self.match_expressions
        )


class NodeSelectorTerm(Part):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        verdicts = [each.holds(labels) for each in self.match_expressions]
        verdicts += (each.holds({"metadata.name": name}) for each in self.match_fields)
        return bool(verdicts) and all(verdicts)


class NodeSelector(Part):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()
