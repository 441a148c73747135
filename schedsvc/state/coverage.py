"""The tasks that each disruption budget covers. Only `Cluster.apply` changes their counts."""

from collections.abc import Iterable, Iterator

from schedsvc.model.allocation import Allocation
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.task import Shape
from schedsvc.model.workload import PendingTask
from schedsvc.state.coverage_counts import Coverage
from schedsvc.state.ledger import Ledger
from schedsvc.state.maps import EMPTY, link, unlink


def budgets_covering(cluster: Ledger, shape: Shape) -> list[DisruptionBudget]:
    """In the order of their names. It looks only at budgets that name one of the shape's labels,
    and at those of its namespace that name none."""
    index, keys = cluster.budgets_by_label, list[str]()
    for label in (None, *shape.labels) if index else ():
        keys += index.get((shape.namespace, label), ())
    if not keys:
        return []
    labels, budgets = dict(shape.labels), cluster.disruption_budgets
    return [budgets[key] for key in sorted(keys) if budgets[key].selector.matches(labels)]


def count_covered(cluster: Ledger, record: Allocation | PendingTask, sign: int) -> None:
    """Adds one task to the budgets that cover it, or takes it away."""
    for budget in budgets_covering(cluster, record.task.shape):
        total = cluster.coverage[budget.key].plus(Coverage.of(record), sign)
        cluster.coverage = cluster.coverage.set(budget.key, total)


def from_budget(
    cluster: Ledger, old: DisruptionBudget | None, new: DisruptionBudget | None
) -> None:
    if old and new and old.selector == new.selector:
        return
    index = cluster.budgets_by_label
    if old is not None:
        for label in old.selector.anchors() or (None,):
            index = unlink(index, (old.namespace, label), old.key)
        cluster.coverage = cluster.coverage.delete(old.key)
    if new is not None:
        for label in new.selector.anchors() or (None,):
            index = link(index, (new.namespace, label), new.key, None)
        total = Coverage()
        for counts in _covered(cluster, new):
            total = total.plus(counts)
        cluster.coverage = cluster.coverage.set(new.key, total)
    cluster.budgets_by_label = index


def _covered(cluster: Ledger, budget: DisruptionBudget) -> Iterator[Coverage]:
    def matching(shapes: Iterable[Shape]) -> set[Shape]:
        own = (shape for shape in shapes if shape.namespace == budget.namespace)
        return {shape for shape in own if budget.selector.matches(dict(shape.labels))}

    if anchors := budget.selector.anchors():
        shapes = matching(s for label in anchors for s in cluster.shapes_by_tag.get(label, EMPTY))
    else:
        shapes = matching(cluster.residents)
    for name in {node for shape in shapes for node, _ in cluster.residents[shape]}:
        node = cluster.node_state(name)
        assert node is not None
        yield from (Coverage.of(e) for e in node.allocations.values() if e.task.shape in shapes)
    if waiting := matching(s for counts in cluster.pending_shapes.values() for s in counts):
        yield from (Coverage.of(e) for e in cluster.pending.values() if e.task.shape in waiting)
