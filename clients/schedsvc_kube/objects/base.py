"""What all objects share: metadata and selectors."""

from typing import Annotated, ClassVar

import msgspec
from msgspec import field

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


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
        return next((each for each in self.metadata.owner_references if each.controller), None)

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


class LabelSelector(Part):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()

    def matches(self, labels: dict[str, str]) -> bool:
        def holds(rule: Expression) -> bool:
            found = labels.get(rule.key) in rule.values if rule.values else rule.key in labels
            return found is (rule.operator in ("In", "Exists"))

        return self.match_labels.items() <= labels.items() and all(
            map(holds, self.match_expressions)
        )


class NodeSelectorTerm(Part):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(Part):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()
