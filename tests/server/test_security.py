import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from schedsvc.server import transport
from schedsvc.server.credentials import Permissions, read_rights
from schedsvc.server.errors import StartupError
from schedsvc.server.settings import load_settings
from schedsvc.server.tls import Tls as ServerTls
from schedsvc.v1.cluster_service_pb2 import SyncRequest, WatchRequest
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc_client import (
    Client,
    PermissionDeniedError,
    Tls,
    UnauthenticatedError,
    UnavailableError,
    node,
    queue,
)
from schedsvc_client.channels import channel_options
from tests.support.certificates import authority, issue
from tests.support.loop import wait_until

ADMIN, READER, BATCH = "admin-0123456789abcdef", "reader-0123456789abcdef", "batch+0123456789/a=="
TOKENS = (
    f"# Who may call\n{ADMIN}\n\n{READER} role=read-only  # dashboards\n{BATCH} manager=batch\n"
)


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    return tmp_path / "tokens"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ca, other_ca = authority(folder, "ca"), authority(folder, "other-ca")
    return SimpleNamespace(
        ca=ca,
        other_ca=other_ca,
        server=issue(ca, "server", "IP:127.0.0.1"),
        renewed=issue(other_ca, "renewed", "IP:127.0.0.1"),
        viewer=issue(ca, "viewer"),
        batch=issue(ca, "worker", "URI:spiffe://example.org/batch"),
        stranger=issue(other_ca, "stranger"),
    )


def write(server, **options):
    with Client(server.address, **options) as client:
        client.register_nodes(node("n"))
    return server.script.requests[-1]


def read(server, **options):
    with Client(server.address, **options) as client:
        client.get_node("n")


def serving_tls(pair):
    return {"tls_cert_file": pair.cert, "tls_key_file": pair.key}


def identity(pki, pair):
    return Tls(pki.ca.cert, pair.cert, pair.key)


@pytest.mark.parametrize("token", [None, "wrong-0123456789abcdef", ADMIN[:-1], ADMIN.upper()])
def test_a_call_without_a_known_token_is_refused(scripted, token_file, log, token):
    server = scripted(auth_token_file=token_file, log_level="debug")
    with Client(server.address, token=token) as client:
        for call in (lambda: client.get_node("n"), client.watch, client.sync):
            with pytest.raises(UnauthenticatedError) as caught:
                call()
            assert "0123456789" not in str(caught.value)
    assert not server.script.requests
    assert len(log.lines("call refused")) == 3
    assert "0123456789" not in log.getvalue()
    status = HealthStub(server.channel).Check(HealthCheckRequest()).status
    assert status == HealthCheckResponse.SERVING


def test_a_read_only_token_reads_and_cannot_write(scripted, token_file):
    server = scripted(auth_token_file=token_file)
    read(server, token=READER)
    with Client(server.address, token=READER) as client:
        client.watch().close()
        for call in (lambda: client.register_nodes([]), lambda: client.heartbeat([]), client.sync):
            with pytest.raises(PermissionDeniedError, match="read-only"):
                call()
    assert len(server.script.requests) == 1


def test_a_bound_token_writes_only_as_its_manager(scripted, token_file):
    server = scripted(auth_token_file=token_file)
    assert write(server, token=ADMIN, manager="any").caller.manager == "any"
    assert write(server, token=BATCH).caller.manager == "batch"
    assert write(server, token=BATCH, manager="batch", generation=3).caller.generation == 3
    for other in ("default", "ci"):
        with pytest.raises(PermissionDeniedError, match=r"caller\.manager"):
            write(server, token=BATCH, manager=other)


def test_a_bound_token_reads_queues_and_cannot_change_them(start_server, token_file):
    server = start_server(auth_token_file=token_file)
    server.client(token=ADMIN).put_queues(queue("team", quota={"cpu": 1}))
    bound = server.client(token=BATCH)
    before = bound.list_queues()
    with pytest.raises(PermissionDeniedError, match="PutQueues needs a credential that is not"):
        bound.put_queues(queue("team", quota={"cpu": 100}))
    with pytest.raises(PermissionDeniedError, match="RemoveQueues needs"):
        bound.remove_queues("team")
    assert bound.list_queues() == before


def test_a_bound_token_syncs_only_its_manager(scripted, token_file):
    server = scripted(auth_token_file=token_file)
    with Client(server.address, token=BATCH, manager="ci") as client:  # noqa: SIM117
        with pytest.raises(PermissionDeniedError, match=r"header\.caller\.manager"):
            client.sync()
    sync = server.channel.stream_unary("/schedsvc.v1.ClusterService/Sync")
    sync(iter([b"\x0a\x00", b"\x38\x01"]), metadata=[("authorization", f"bearer {BATCH}")])
    first, last = server.script.requests
    assert first.header.caller.manager == "batch"
    assert not last.HasField("header")


def test_tokens_change_without_a_restart(scripted, token_file, log, monkeypatch):
    monkeypatch.setattr(transport, "RELOAD_SECONDS", 0.01)
    server = scripted(auth_token_file=token_file)
    watch = ClusterServiceStub(server.channel).Watch(
        WatchRequest(), metadata=[("authorization", f"Bearer {READER}")]
    )
    next(watch)

    server.call(token_file.write_text, "short\n")
    wait_until(lambda: log.lines("keeping the credentials last read"))
    read(server, token=READER)

    server.call(token_file.write_text, f"new-{READER}\n")
    with pytest.raises(grpc.RpcError, match="credentials changed"):
        next(watch)
    read(server, token=f"new-{READER}")
    with pytest.raises(UnauthenticatedError):
        read(server, token=READER)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (ADMIN, grpc.StatusCode.UNAUTHENTICATED),
        (f"{BATCH} role=read-only", grpc.StatusCode.PERMISSION_DENIED),
        (f"{BATCH} manager=ci", grpc.StatusCode.PERMISSION_DENIED),
    ],
)
def test_an_open_sync_does_not_outlive_its_rights(
    scripted, token_file, log, monkeypatch, line, code
):
    monkeypatch.setattr(transport, "RELOAD_SECONDS", 0.01)
    server, withdrawn = scripted(auth_token_file=token_file), threading.Event()

    def messages():
        yield SyncRequest(header={}, complete=True)
        withdrawn.wait(60)

    metadata = [("authorization", f"Bearer {BATCH}")]
    sync = ClusterServiceStub(server.channel).Sync.future(messages(), metadata=metadata)
    wait_until(lambda: server.script.requests)
    server.call(token_file.write_text, line)
    wait_until(lambda: log.lines("a credential was withdrawn or changed"))
    withdrawn.set()
    assert sync.code() == code


def test_a_pipe_is_no_credentials_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StartupError, match="not a plain file"):
        read_rights(tmp_path / "pipe", tokens=True)


def test_an_empty_token_file_lets_nobody_in(scripted, token_file, log):
    token_file.write_text("")
    with pytest.raises(UnauthenticatedError):
        read(scripted(auth_token_file=token_file), token=ADMIN)
    assert log.lines("no credential is listed, so every call is refused")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_reads_the_same_however_it_was_saved(token_file, encoding):
    text = TOKENS.replace(" role=read-only", "\tRole=Read-Only").replace("\n", " \r\n")
    token_file.write_bytes(text.encode(encoding))
    assert read_rights(token_file, tokens=True) == {
        ADMIN: Permissions(),
        READER: Permissions(read_only=True),
        BATCH: Permissions(manager="batch"),
    }


@pytest.mark.parametrize(
    "line",
    [
        "0123456789",
        ADMIN,
        f"{READER} read-only",
        f"{READER},role=read-only",
        f"{READER} role=reader",
        f"{READER} rol=read-only",
        f"{READER} manager=",
        f"{READER} manager='a'",
        f"{READER} manager=a read-only",
        f"{READER} role=read-only role=read-write",
        f"{READER} {BATCH}",
    ],
)
def test_a_doubtful_line_is_refused_by_number_and_never_quoted(token_file, line):
    token_file.write_text(f"{ADMIN}\n{line}\n")
    with pytest.raises(StartupError, match="tokens, line 2: ") as caught:
        read_rights(token_file, tokens=True)
    assert "0123456789" not in str(caught.value)


def test_tls_serves_only_clients_that_use_it(scripted, pki, token_file):
    server = scripted(**serving_tls(pki.server), auth_token_file=token_file)
    write(server, tls=Tls(pki.ca.cert), token=ADMIN)
    with pytest.raises(UnavailableError):
        write(server, token=ADMIN, timeout=0.3, attempt_timeout=30)
    assert len(server.script.requests) == 1


def handshake_works(server, tls):
    options = channel_options(server.address)
    with grpc.secure_channel(server.address, tls.credentials(), options) as channel:
        return HealthStub(channel).Check.future(HealthCheckRequest()).exception() is None


def test_mutual_tls_needs_a_certificate_of_the_authority(scripted, pki):
    server = scripted(**serving_tls(pki.server), tls_client_ca_file=pki.ca.cert)
    write(server, tls=identity(pki, pki.viewer))
    assert not handshake_works(server, Tls(pki.ca.cert))
    assert not handshake_works(server, identity(pki, pki.stranger))


def test_certificates_carry_rights_which_a_token_cannot_widen(scripted, pki, tmp_path, token_file):
    clients = tmp_path / "clients"
    clients.write_text("viewer role=read-only\nspiffe://example.org/batch manager=ci\n")
    server = scripted(
        **serving_tls(pki.server),
        tls_client_ca_file=pki.ca.cert,
        auth_client_file=clients,
        auth_token_file=token_file,
    )
    assert write(server, tls=identity(pki, pki.batch), token=ADMIN).caller.manager == "ci"
    read(server, tls=identity(pki, pki.viewer), token=ADMIN)
    with pytest.raises(PermissionDeniedError, match="read-only"):
        write(server, tls=identity(pki, pki.viewer), token=ADMIN)
    with pytest.raises(PermissionDeniedError, match="different managers"):
        write(server, tls=identity(pki, pki.batch), token=BATCH)
    with pytest.raises(UnauthenticatedError, match="certificate"):
        read(server, tls=identity(pki, pki.server), token=ADMIN)
    with pytest.raises(UnauthenticatedError, match="Bearer"):
        read(server, tls=identity(pki, pki.batch))


def test_a_renewed_certificate_needs_no_restart(scripted, pki, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "RELOAD_SECONDS", 0.01)
    cert, key = shutil.copy(pki.server.cert, tmp_path), shutil.copy(pki.server.key, tmp_path)
    server = scripted(tls_cert_file=cert, tls_key_file=key)
    assert not handshake_works(server, Tls(pki.other_ca.cert))
    shutil.copy(pki.renewed.cert, cert)
    shutil.copy(pki.renewed.key, key)
    wait_until(lambda: handshake_works(server, Tls(pki.other_ca.cert)))


def test_unusable_tls_files_are_named(pki, tmp_path):
    for files, problem in [
        ((pki.server.cert, pki.viewer.key, None), r"viewer\.key is not the .* key of"),
        ((pki.server.key, pki.server.key, None), r"server\.key holds no PEM certificate"),
        ((pki.server.cert, pki.server.key, pki.ca.key), r"ca\.key holds no PEM certificate"),
        ((tmp_path / "gone", pki.server.key, None), r"cannot read .*gone"),
    ]:
        with pytest.raises(StartupError, match=problem):
            ServerTls(*files)


def test_a_client_names_its_unusable_tls_files(pki):
    for files, problem in [
        ((pki.ca.key,), r"ca\.key holds no PEM certificate"),
        ((pki.ca.cert, pki.viewer.key, pki.viewer.cert), r"viewer\.key holds no PEM certificate"),
        ((pki.ca.cert, pki.viewer.cert, pki.batch.key), r"worker\.key is not the .* key of"),
    ]:
        with pytest.raises(ValueError, match=problem):
            Client(tls=Tls(*files))


def test_a_certificate_for_another_name_is_named_as_the_cause(scripted, pki, tmp_path):
    (tmp_path / "ca").write_text(Path(pki.ca.cert).read_text(), "utf-8-sig")
    server = scripted(**serving_tls(pki.server))
    read(server, tls=Tls(tmp_path / "ca"))
    with pytest.raises(UnavailableError, match="for another name"):
        read(server, tls=Tls(pki.ca.cert, server_name="other.test"), connect_timeout=0)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "sched.example"])
def test_listening_beyond_loopback_needs_authentication_or_consent(host):
    listen, tls = f"{host}:50051", {"tls_cert_file": "c", "tls_key_file": "k"}
    for settings in ({}, tls):
        with pytest.raises(StartupError, match="--insecure"):
            load_settings(listen=listen, **settings)
    for settings in (
        {"insecure": True},
        {"auth_token_file": "t"},
        tls | {"tls_client_ca_file": "a"},
    ):
        assert str(load_settings(listen=listen, **settings).listen) == listen
