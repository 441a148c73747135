"""The server's certificate, and the authority that clients' certificates must come from."""

import ssl
from pathlib import Path
from typing import Any

import grpc

from schedsvc.server.credentials import read_secret
from schedsvc.server.errors import StartupError


class Tls:
    """gRPC credentials that follow their files, so a renewed certificate needs no restart."""

    def __init__(self, cert_file: Path, key_file: Path, client_ca_file: Path | None) -> None:
        self._cert_file = cert_file
        self._key_file = key_file
        self._client_ca_file = client_ca_file
        self._loaded: tuple[bytes, bytes, bytes | None] | None = None
        self._renewed: Any = None
        self.reload()
        self.credentials = grpc.dynamic_ssl_server_credentials(
            self._take_renewed(),
            self._take_renewed,
            require_client_authentication=client_ca_file is not None,
        )

    def reload(self) -> None:
        """Reads the files again. If they are not usable it raises, and the old ones stay."""
        cert, key = read_secret(self._cert_file), read_secret(self._key_file)
        authority = read_secret(self._client_ca_file) if self._client_ca_file else None
        if (cert, key, authority) == self._loaded:
            return
        self._check(cert, authority)
        self._loaded = (cert, key, authority)
        self._renewed = grpc.ssl_server_certificate_configuration([(key, cert)], authority)

    def _take_renewed(self) -> Any:
        """gRPC asks before each handshake. None means no change."""
        renewed, self._renewed = self._renewed, None
        return renewed

    def _check(self, cert: bytes, authority: bytes | None) -> None:
        """gRPC would only say that it failed to bind."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        for path, data in ((self._cert_file, cert), (self._client_ca_file, authority)):
            try:
                if data is not None:
                    context.load_verify_locations(cadata=data.decode("ascii", "ignore"))
            except (ssl.SSLError, ValueError):
                raise StartupError(f"{path} holds no PEM certificate") from None
        try:
            context.load_cert_chain(self._cert_file, self._key_file, password=b"")
        except OSError:
            raise StartupError(
                f"{self._key_file} is not the unencrypted PEM key of {self._cert_file}, "
                "or one of them is not plain ASCII"
            ) from None
