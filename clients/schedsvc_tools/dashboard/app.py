"""The pages. Every request reads from the server, and none can write to it."""

from collections.abc import Sequence
from contextlib import suppress

from flask import Flask, Response, abort, render_template, request
from werkzeug.exceptions import HTTPException

from schedsvc.v1.history_service_pb2 import HistoryEvent
from schedsvc.v1.node_pb2 import NodeStatus
from schedsvc.v1.queue_pb2 import QueueStatus, WorkloadStatus
from schedsvc_client import (
    GPU,
    Client,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    SchedsvcError,
    UnauthenticatedError,
)
from schedsvc_tools import words
from schedsvc_tools.bookings import Bookings
from schedsvc_tools.cards import cards_of
from schedsvc_tools.dashboard.fleet_map import FleetMap
from schedsvc_tools.dashboard.palette import Palette
from schedsvc_tools.dashboard.queue_bars import queue_lines
from schedsvc_tools.dashboard.usage_chart import Chart, first_day_ms, usage_chart
from schedsvc_tools.queue_tree import subtree, workloads_in

_ROWS_SHOWN = 50
_MOST_FORECAST = 200
"""With more waiting workloads than this, only a workload's own page asks for a forecast."""
_RECENT_MS = 3_600_000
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
    app.jinja_env.filters.update(milli=words.whole_units)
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
        client, now_ms = self._client, words.now_ms()
        nodes, queues, windows = client.list_nodes(), client.list_queues(), client.list_windows()
        fleet, palette = FleetMap(nodes, Bookings(windows, now_ms)), Palette(queues)
        allocations = client.list_allocations() if fleet.shows_queues else []
        return render_template(
            "overview.html",
            fleet=fleet,
            racks=fleet.racks(self._rack_label, allocations, palette),
            palette=palette,
            queues=queue_lines(queues, _drivers(nodes)),
            waiting=self._waiting(queues),
            chart=self._chart("", palette),
            evictions=self._recent_evictions(""),
            windows=sorted(windows, key=lambda each: each.start_time_unix_ms),
        )

    def workload(self) -> str:
        name, client, status = _name(), self._client, None
        with suppress(NotFoundError):
            status = client.get_workload(name, forecast=True)
        allocations = client.list_allocations(workload=name)
        story = client.list_history(workload=name)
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
        client = self._client
        status, bookings = client.get_node(_name()), Bookings(client.list_windows(), words.now_ms())
        return render_template(
            "node.html",
            status=status,
            is_booked=bookings.is_booked(status.node),
            windows=bookings.of(status.node),
            cards=cards_of(status),
            allocations=client.list_allocations(node=status.node.name),
        )

    def queue(self) -> str:
        name, client = _name(), self._client
        everyone = client.list_queues()
        status = next((each for each in everyone if each.queue.name == name), None)
        if status is None:
            abort(404, f"There is no queue {name}.")
        names, palette = subtree(everyone, name), Palette(everyone)
        queues = [each for each in everyone if each.queue.name in names]
        since_ms = first_day_ms(words.now_ms())
        return render_template(
            "queue.html",
            queue=status.queue,
            palette=palette,
            queues=queue_lines(queues, _drivers(client.list_nodes())),
            waiting=self._waiting(queues),
            placed=[each for each in workloads_in(client, names) if each.placed_count],
            chart=self._chart(name, palette),
            evictions=self._recent_evictions(name),
            users=client.list_usage("user", queue=name, since_time_unix_ms=since_ms),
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

    def _waiting(self, queues: Sequence[QueueStatus]) -> list[WorkloadStatus]:
        """Of a tree of queues, or of all."""
        names = {each.queue.name for each in queues}
        count = sum(e.pending_workload_count for e in queues if e.queue.parent not in names)
        if not count:
            return []
        forecast = count <= _MOST_FORECAST
        waiting = workloads_in(self._client, names, pending_only=True, forecast=forecast)
        return sorted(waiting, key=lambda each: (each.forecast.position, each.enqueue_time_unix_ms))

    def _chart(self, queue: str, palette: Palette) -> Chart:
        now_ms, by = words.now_ms(), ("queue", "day")
        sums = self._client.list_usage(by, queue=queue, since_time_unix_ms=first_day_ms(now_ms))
        return usage_chart(sums, now_ms, palette)

    def _recent_evictions(self, queue: str) -> list[HistoryEvent]:
        """The latest first."""
        since_ms, kind = words.now_ms() - _RECENT_MS, HistoryEvent.KIND_EVICTED
        return self._client.list_history(queue=queue, kind=kind, since_time_unix_ms=since_ms)[::-1]


def _drivers(nodes: Sequence[NodeStatus]) -> set[str]:
    return {GPU} | {each.driver for status in nodes for each in status.node.device_lists}


def _name() -> str:
    return request.args.get("name") or abort(404, "Nothing is named.")


def _failed(error: SchedsvcError) -> tuple[str, int]:
    if isinstance(error, NotFoundError | InvalidArgumentError):
        return render_template("problem.html", title="Not found", detail=str(error)), 404
    is_refused = isinstance(error, UnauthenticatedError | PermissionDeniedError)
    title = "The server refuses the dashboard" if is_refused else "The server does not answer"
    return render_template("problem.html", title=title, detail=str(error), retries=True), 503


def _not_found(error: HTTPException) -> tuple[str, int]:
    return render_template("problem.html", title="Not found", detail=error.description), 404


def _with_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
