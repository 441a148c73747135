"""Decides who is calling, and whether they may."""

import hashlib
from typing import Any

import structlog
from google.protobuf.message import Message

from schedsvc.model.errors import PermissionDeniedError
from schedsvc.server.credentials import Permissions, read_rights
from schedsvc.server.errors import UnauthenticatedError
from schedsvc.server.methods import Method
from schedsvc.server.settings import Settings

log = structlog.get_logger()


class Authenticator:
    """Checks bearer tokens and the names in client certificates. Where both are set, both bind."""

    def __init__(self, settings: Settings) -> None:
        self._token_file = settings.auth_token_file
        self._client_file = settings.auth_client_file
        self._tokens: dict[bytes, Permissions] = {}
        self._clients: dict[bytes, Permissions] = {}
        self.reload()
        for path, known in ((self._token_file, self._tokens), (self._client_file, self._clients)):
            if path and not known:
                log.warning("no credential is listed, so every call is refused", file=str(path))

    def reload(self) -> bool:
        """Reads the files again, and says whether a credential has lost or changed its rights."""
        tokens = read_rights(self._token_file, tokens=True) if self._token_file else {}
        clients = read_rights(self._client_file, tokens=False) if self._client_file else {}
        before = self._tokens.items() | self._clients.items()
        self._tokens = {_digest(token): rights for token, rights in tokens.items()}
        self._clients = {name.encode(): rights for name, rights in clients.items()}
        return not before <= self._tokens.items() | self._clients.items()

    def authorize(self, method: Method, context: Any) -> str:
        """Raises unless the call is allowed. Returns the manager that it is bound to, if any."""
        held = self._certificate_rights(context) if self._client_file else []
        if self._token_file:
            held.append(self._token_rights(context))
        if method.writes and any(rights.read_only for rights in held):
            raise PermissionDeniedError(f"{method.name} writes, and the credential is read-only")
        managers = {rights.manager for rights in held if rights.manager}
        if len(managers) > 1:
            raise PermissionDeniedError("the call's credentials are bound to different managers")
        if managers and method.writes and (method.fleet_wide or method.caller_path is None):
            raise PermissionDeniedError(f"{method.name} needs a credential that is not bound")
        return managers.pop() if managers else ""

    def _token_rights(self, context: Any) -> Permissions:
        for key, value in context.invocation_metadata() or ():
            if key == "authorization":
                scheme, _, token = value.partition(" ")
                rights = self._tokens.get(_digest(token.strip()))
                if scheme.lower() != "bearer" or rights is None:
                    raise UnauthenticatedError("the bearer token is not valid")
                return rights
        raise UnauthenticatedError("the call needs the metadata `authorization: Bearer TOKEN`")

    def _certificate_rights(self, context: Any) -> list[Permissions]:
        peer = context.auth_context()
        names = [*peer.get("x509_subject_alternative_name", ()), *peer.get("x509_common_name", ())]
        held = [self._clients[name] for name in names if name in self._clients]
        if not held:
            raise UnauthenticatedError("no name in the client's certificate is known")
        return held


def bind_to_manager(request: Message, caller_path: tuple[str, ...], manager: str) -> None:
    """Makes the request that manager's. It may name the manager or leave it out."""
    holder: Any = request
    for name in caller_path[:-1]:
        if not holder.HasField(name):
            return  # A later message of a stream: the first one named the caller.
        holder = getattr(holder, name)
    caller = getattr(holder, caller_path[-1])
    if caller.manager not in ("", manager):
        raise PermissionDeniedError(
            f"{'.'.join(caller_path)}.manager: the credential is bound to manager {manager!r}"
        )
    caller.manager = manager


def _digest(token: str) -> bytes:
    """Tokens are looked up by digest, so that the time taken tells nothing of them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
