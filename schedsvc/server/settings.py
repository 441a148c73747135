"""Every setting of the server. Each is a flag of `schedsvc serve` and a `SCHEDSVC_*` variable."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from schedsvc.model.memo import DEFAULT_CACHE_BYTES
from schedsvc.server.address import Address, TcpAddress, parse_address
from schedsvc.server.errors import StartupError

MAX_MESSAGE_BYTES = 64 << 20


def _address(value: object) -> Address:
    return parse_address(str(value).strip())


def _tcp_address(value: object) -> TcpAddress:
    address = _address(value)
    if not isinstance(address, TcpAddress):
        raise ValueError("expected HOST:PORT")
    return address


def _mode(value: object) -> int:
    if not re.fullmatch(r"0?[0-7]{3}", str(value)):
        raise ValueError("expected an octal mode, such as 660")
    return int(str(value), 8)


_Address = Annotated[Address, NoDecode, PlainValidator(_address)]
_TcpAddress = Annotated[TcpAddress, PlainValidator(_tcp_address)]
_AnyCase = BeforeValidator(lambda value: str(value).strip().lower())


def _setting(default: Any, group: str, value: str, description: str, **bounds: Any) -> Any:
    """`group` heads it in the help, and `value` names its value there."""
    extra: dict[str, Any] = {"group": group, "value": value}
    return Field(default, description=description, json_schema_extra=extra, **bounds)


def _limit(default: int, description: str) -> Any:
    return _setting(default, "Limits", "N", description, ge=1, le=2**40)


class Settings(BaseSettings):
    """A value that is passed in wins over the environment."""

    model_config = SettingsConfigDict(
        env_prefix="SCHEDSVC_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    listen: _Address = _setting(
        "127.0.0.1:50051", "Basics", "ADDR", "HOST:PORT or unix:///PATH. Port 0 takes a free one."
    )
    store: SecretStr = _setting(
        "sqlite:///schedsvc.db", "Basics", "URL", "sqlite:///FILE or postgresql://USER@HOST/DB."
    )
    default_node_policy: str | None = _setting(
        None, "Basics", "NAME", "The scorer for tasks that name none, such as binpack or spread."
    )
    shutdown_grace_seconds: float = _setting(
        10, "Basics", "SECONDS", "How long calls may take to finish after SIGTERM.", ge=0, le=3600
    )

    hold_after_seconds: float = _setting(
        10, "Queues", "SECONDS", "How long work waits before room is held for it.", ge=0, le=10**9
    )
    min_hold_seconds: float = _setting(
        600, "Queues", "SECONDS", "The shortest time before a hold is made anew.", ge=0.1, le=86_400
    )
    history_days: float = _setting(
        90, "Queues", "DAYS", "How long history and usage are kept. 0 keeps none.", ge=0, le=3650
    )
    gang_grace_seconds: float = _setting(
        60, "Queues", "SECONDS", "How long a gang may stay under its minimum.", ge=0, le=10**9
    )
    exit_deadline_seconds: float = _setting(
        300, "Queues", "SECONDS", "How long a stopping task's exit is counted on.", ge=0, le=10**9
    )

    cell: str = _setting(
        "default", "Replicas", "NAME", "The cell to serve, among those in a PostgreSQL database."
    )
    advertise: Annotated[_Address | None, NoDecode] = _setting(
        None, "Replicas", "ADDR", "Where standbys send clients while this server leads."
    )
    lease_seconds: float = _setting(
        5, "Replicas", "SECONDS", "How long a silent leader keeps its lease.", ge=0.1, le=3600
    )

    tls_cert_file: Path | None = _setting(
        None, "Security", "FILE", "The server's certificate chain, in PEM. Turns TLS on."
    )
    tls_key_file: Path | None = _setting(None, "Security", "FILE", "The certificate's key, in PEM.")
    tls_client_ca_file: Path | None = _setting(
        None, "Security", "FILE", "Require client certificates signed by these authorities."
    )
    auth_client_file: Path | None = _setting(
        None, "Security", "FILE", "The names in client certificates that may call, with rights."
    )
    auth_token_file: Path | None = _setting(
        None, "Security", "FILE", "Require one of the bearer tokens that this file lists."
    )
    insecure: bool = _setting(
        False, "Security", "", "Allow listening beyond loopback with no authentication."
    )
    socket_mode: Annotated[int, PlainValidator(_mode)] = _setting(
        "600", "Security", "MODE", "The permissions of a Unix socket."
    )

    max_calls: int = _limit(1024, "Calls in progress, other than those counted below.")
    max_reports: int = _limit(4096, "Heartbeat and ReportAllocations calls in progress.")
    max_streams: int = _limit(1024, "Open Sync and StreamFilter streams.")
    max_batch_streams: int = _limit(1024, "Open BatchCalls streams.")
    max_watchers: int = _limit(1024, "Open Watch streams.")
    max_queued_writes: int = _limit(1024, "Plans and other writes that wait for their turn.")
    max_cycles: int = _limit(10_000, "Open cycles. The least recently used makes way.")
    cycle_ttl_ms: int = _limit(60_000, "How long a cycle lasts without use.")
    max_watch_events: int = _limit(200_000, "Recent events, kept for watches to resume from.")
    max_receipts: int = _limit(100_000, "Request ids that are remembered.")
    max_receipt_bytes: int = _limit(64 << 20, "The size of the replies remembered with them.")
    receipt_retention_ms: int = _limit(3_600_000, "How long a request id is remembered.")
    max_tombstones: int = _limit(100_000, "Deletions that are remembered for Sync.")
    max_cache_bytes: int = _limit(DEFAULT_CACHE_BYTES, "The size of results cached for speed.")
    snapshot_min_log_bytes: int = _limit(16 << 20, "The log size below which it is not compacted.")

    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = _setting(
        "info", "Observability", "LEVEL", "debug (a line for every call), info, warning or error."
    )
    log_format: Annotated[Literal["auto", "json", "text"], _AnyCase] = _setting(
        "auto", "Observability", "FORMAT", "json, text, or auto: text only on a terminal."
    )
    metrics_listen: Annotated[_TcpAddress | None, NoDecode] = _setting(
        None, "Observability", "ADDR", "Serve Prometheus metrics at http://HOST:PORT/metrics."
    )
    health_listen: Annotated[_Address | None, NoDecode] = _setting(
        None, "Observability", "ADDR", "Also serve health checks here, alone and without TLS."
    )

    @property
    def authenticates(self) -> bool:
        """Whether callers must prove who they are."""
        return bool(self.auth_token_file or self.tls_client_ca_file)

    @model_validator(mode="after")
    def _check_security(self) -> Self:
        for name, needed in (
            ("tls_cert_file", "tls_key_file"),
            ("tls_key_file", "tls_cert_file"),
            ("tls_client_ca_file", "tls_cert_file"),
            ("auth_client_file", "tls_client_ca_file"),
        ):
            if getattr(self, name) and not getattr(self, needed):
                raise ValueError(f"{flag_of(name)} needs {flag_of(needed)}")
        if not (self.listen.is_local or self.authenticates or self.insecure):
            raise ValueError(
                f"anyone who can reach {self.listen} could change the state: give "
                "--auth-token-file or --tls-client-ca-file, or accept that with --insecure"
            )
        return self


def load_settings(**given: Any) -> Settings:
    """The settings, from `given`, then the environment. Raises StartupError if one is wrong."""
    try:
        return Settings(**given)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            text = problem["msg"].removeprefix("Value error, ")
            if problem["loc"]:
                name = str(problem["loc"][0])
                text = f"{flag_of(name) if name in given else variable_of(name)}: {text}"
            problems.append(text)
        raise StartupError("\n".join(problems)) from None


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_of(setting: str) -> str:
    return f"SCHEDSVC_{setting.upper()}"
