"""Start forecasts."""

from collections.abc import Mapping

from schedsvc.codec.common import write_rejection
from schedsvc.codec.replies import bytes_in_list, check_reply_bytes
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection
from schedsvc.model.start_forecast import StartForecast
from schedsvc.v1 import queue_pb2 as pb
from schedsvc.v1.scheduler_service_pb2 import SimulateResponse


def write_forecast(out: pb.StartForecast, forecast: StartForecast, now_ms: int) -> None:
    """A shared forecast may be some seconds old, but no start lies in the past."""
    out.position = forecast.position
    if isinstance(forecast.start, Rejection):
        write_rejection(out.unknown, forecast.start)
    else:
        out.start_time_unix_ms = max(forecast.start, now_ms)


def write_forecasts(
    out: SimulateResponse, forecasts: Mapping[str, StartForecast], now_ms: int
) -> Steps[None]:
    size = out.ByteSize()
    for name, forecast in forecasts.items():
        write_forecast(out.forecasts[name], forecast, now_ms)
        size += bytes_in_list(name) + bytes_in_list(out.forecasts[name])
        check_reply_bytes(size)
        yield
