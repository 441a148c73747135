"""The pages. Every request reads from the server, and none can write to it."""

from collections.abc import Sequence
from contextlib import suppress

from flask import Flask, Response, abort, render_template, request
from werkzeug.exceptions import HTTPException

from schedsvc.v1.queue_pb2 import WorkloadStatus
from schedsvc_client import Client, InvalidArgumentError, NotFoundError, SchedsvcError
from schedsvc_client.quantity import format_milli
from schedsvc_tools import words
from schedsvc_tools.dashboard import views
from schedsvc_tools.fleet import device_loads

_ROWS_SHOWN = 50
_MOST_FORECAST = 200
"""With more waiting workloads than this, only a workload's own page asks for a forecast."""
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def create_app(client: Client, hosts: Sequence[str], rack_label: str = "") -> Flask:
    """It answers only requests whose Host header is one of `hosts`."""
    app, pages = Flask(__name__), _Pages(client, rack_label)
    app.config["TRUSTED_HOSTS"] = list(hosts)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.globals.update(words=words, server=client.address, most=_ROWS_SHOWN)
    app.jinja_env.filters.update(milli=_whole_units, level=views.level)
    app.add_url_rule("/", view_func=pages.overview)
    for page in (pages.workload, pages.node, pages.queue, pages.search):
        app.add_url_rule(f"/{page.__name__}", view_func=page)
    app.register_error_handler(SchedsvcError, _failed)
    app.register_error_handler(404, _not_found)
    app.after_request(_with_headers)
    return app


class _Pages:
    """Names go in the query, where any text is safe."""

    def __init__(self, client: Client, rack_label: str) -> None:
        self._client, self._rack_label = client, rack_label

    def overview(self) -> str:
        fleet = views.fleet_map(self._client.list_nodes(), self._rack_label)
        queues = self._client.list_queues()
        count = sum(each.pending_workload_count for each in queues if not each.queue.parent)
        return render_template(
            "overview.html",
            fleet=fleet,
            queues=views.queue_lines(queues, fleet.drivers),
            waiting=self._waiting("", count),
            chart=self._chart(""),
        )

    def workload(self) -> str:
        name, client, status = _name(), self._client, None
        with suppress(NotFoundError):
            status = client.get_workload(name, forecast=True)
        allocations, story = (
            client.list_allocations(workload=name),
            client.list_history(workload=name),
        )
        if not (status or allocations or story):
            abort(404, f"There is no workload {name}.")
        owner = status.terms if status else allocations[0].terms if allocations else story[-1]
        return render_template(
            "workload.html",
            name=name,
            status=status,
            owner=owner,
            allocations=allocations,
            story=story,
        )

    def node(self) -> str:
        status = self._client.get_node(_name())
        devices = [device for each in status.node.device_lists for device in each.devices]
        return render_template(
            "node.html",
            status=status,
            devices=list(zip(devices, device_loads(status), strict=True)),
            allocations=self._client.list_allocations(node=status.node.name),
        )

    def queue(self) -> str:
        name, queues = _name(), self._client.list_queues()
        status = next((each for each in queues if each.queue.name == name), None)
        if status is None:
            abort(404, f"There is no queue {name}.")
        drivers = views.fleet_map(self._client.list_nodes(), "").drivers
        return render_template(
            "queue.html",
            name=name,
            queues=[line for line in views.queue_lines(queues, drivers) if line.name == name],
            waiting=self._waiting(name, status.pending_workload_count),
            chart=self._chart(name),
            users=self._client.list_usage("user", queue=name, since_time_unix_ms=_chart_start_ms()),
        )

    def search(self) -> str:
        text, client = request.args.get("q", "").strip(), self._client
        workloads = [(each.name, each.terms.user) for each in client.list_workloads()]
        workloads += [(e.workload, e.terms.user) for e in client.list_allocations() if e.workload]
        if text and client.list_history(workload=text):
            workloads.append((text, ""))
        known = {
            "workload": workloads,
            "queue": [(each.queue.name, "") for each in client.list_queues()],
            "node": [(each.node.name, "") for each in client.list_nodes()],
        }
        wanted = text.casefold()
        found = {
            kind: sorted({name for name, user in entries if wanted in f"{name}\n{user}".casefold()})
            for kind, entries in known.items()
        }
        return render_template("search.html", text=text, found=found)

    def _waiting(self, queue: str, count: int) -> list[WorkloadStatus]:
        forecast = 0 < count <= _MOST_FORECAST
        waiting = self._client.list_workloads(queue=queue, pending_only=True, forecast=forecast)
        return sorted(waiting, key=lambda each: (each.forecast.position, each.enqueue_time_unix_ms))

    def _chart(self, queue: str) -> views.Chart:
        since_ms = _chart_start_ms()
        sums = self._client.list_usage(("queue", "day"), queue=queue, since_time_unix_ms=since_ms)
        return views.usage_chart(sums, words.now_ms())


def _chart_start_ms() -> int:
    return (words.now_ms() // 86_400_000 - views.DAYS_CHARTED + 1) * 86_400_000


def _name() -> str:
    return request.args.get("name") or abort(404, "Nothing is named.")


def _whole_units(milli: int) -> str:
    whole, dot, rest = format_milli(milli).partition(".")
    return f"{int(whole):,}{dot}{rest}"


def _failed(error: SchedsvcError) -> tuple[str, int]:
    if isinstance(error, NotFoundError | InvalidArgumentError):
        return render_template("problem.html", title="Not found", detail=str(error)), 404
    detail = f"{error}. This page keeps trying."
    return render_template("problem.html", title="The server does not answer", detail=detail), 503


def _not_found(error: HTTPException) -> tuple[str, int]:
    return render_template("problem.html", title="Not found", detail=error.description), 404


def _with_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
