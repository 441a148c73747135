"""`schedsvc demo`."""

from schedsvc.cli.options import Connection, own_server_command
from schedsvc.cli.output import print_table, say


@own_server_command
def demo(connection: Connection) -> None:
    """Show a small GPU fleet, one cycle, a commit and a refused conflict."""
    from schedsvc.cli import rows
    from schedsvc_tools.demo import run_demo
    from schedsvc_tools.sandbox import TOOL_LABEL

    with connection.or_own_server() as target, target.client() as client:
        for number, step in enumerate(run_demo(client), 1):
            say(f"{number}. {step.title}", "bold")
            for line in step.lines:
                say(f"   {line}")
            say()
        fleet = client.list_nodes(selector={TOOL_LABEL: "demo"})
    print_table(rows.NODE_HEADERS, map(rows.node_row, fleet))
