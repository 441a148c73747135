"""Made-up nodes on a server that may also hold real ones."""

from collections.abc import Sequence

from schedsvc.v1.node_pb2 import TAINT_EFFECT_NO_SCHEDULE, Node
from schedsvc.v1.task_pb2 import TaskSpec, Toleration
from schedsvc_client import Client
from schedsvc_tools.errors import ToolError

TOOL_LABEL = "schedsvc/tool"
_NODES_PER_REQUEST = 500


def register_fleet(client: Client, tool: str, nodes: Sequence[Node]) -> TaskSpec:
    """Replaces the nodes of the tool's last run. Returns what to merge into every task's spec.

    Beside other nodes, a selector, a taint and a namespace keep the two kinds of work apart. On an
    empty server nothing is added, so that measurements are of the stated workload.
    """
    known = [status.node for status in client.list_nodes()]
    others = {node.name for node in known if node.labels.get(TOOL_LABEL) != tool}
    if clash := next((node.name for node in nodes if node.name in others), None):
        raise ToolError(f"the server already has a node {clash!r}, which {tool} would replace")
    leftovers = [node.name for node in known if node.name not in others]
    for start in range(0, len(leftovers), _NODES_PER_REQUEST):
        client.remove_nodes(leftovers[start : start + _NODES_PER_REQUEST])

    mark = Node(labels={TOOL_LABEL: tool})
    if others:
        mark.taints.add(key=TOOL_LABEL, value=tool, effect=TAINT_EFFECT_NO_SCHEDULE)
    for start in range(0, len(nodes), _NODES_PER_REQUEST):
        client.register_nodes(
            _marked(node, mark) for node in nodes[start : start + _NODES_PER_REQUEST]
        )
    if not others:
        return TaskSpec()
    return TaskSpec(
        namespace=f"schedsvc-{tool}",
        node_selector={TOOL_LABEL: tool},
        tolerations=[Toleration(key=TOOL_LABEL, value=tool)],
    )


def _marked(node: Node, mark: Node) -> Node:
    copy = Node()
    copy.CopyFrom(node)
    copy.MergeFrom(mark)
    return copy
