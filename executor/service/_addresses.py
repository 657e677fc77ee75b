"""Addresses, and the rule that only this machine's own may do without TLS."""

import ipaddress
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import attrs

Trust: TypeAlias = bool | str | os.PathLike[str] | ssl.SSLContext | None


@attrs.frozen
class Address:
    host: str = ""
    port: int = 0
    path: str = ""  # of a Unix socket

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if text.startswith("unix:") and len(text) > len("unix:"):
            return cls(path=text.removeprefix("unix:"))
        bracketed = host.startswith("[") and host.endswith("]")
        host = host[1:-1] if bracketed else host
        if host and (bracketed or ":" not in host) and port.isdecimal() and int(port) < 65536:
            return cls(host, int(port))
        raise ValueError(f"an address is HOST:PORT, [IPV6]:PORT or unix:PATH, not {text!r}")

    @property
    def target(self) -> str:
        """The host to bind or dial. No resolver is trusted to keep `localhost` on this machine."""
        return "127.0.0.1" if self.host == "localhost" else self.host

    @property
    def is_local(self) -> bool:
        try:
            return bool(self.path) or ipaddress.ip_address(self.target).is_loopback
        except ValueError:
            return False

    @contextmanager
    def binding(self) -> Iterator[None]:
        """Name this address in the system's errors, which do not."""
        try:
            yield
        except OSError as error:
            text = f"cannot listen on {self}: {error.strerror or error}"
            raise (type(error)(error.errno, text) if error.errno else OSError(text)) from None

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def client_tls(address: Address, tls: Trust) -> ssl.SSLContext | None:
    if tls is False and not address.is_local:
        raise ValueError(f"{address} is not a loopback address, so it needs TLS")
    if tls is False or (tls is None and address.is_local):
        return None
    if not isinstance(tls, ssl.SSLContext):
        return ssl.create_default_context(cafile=None if tls is None or tls is True else tls)
    if not tls.check_hostname:  # which implies that the certificate is verified
        raise ValueError("the TLS context must verify the worker's certificate and host name")
    return tls


def check_server_tls(address: Address, tls: ssl.SSLContext | None) -> None:
    if tls is None and not address.is_local:
        raise ValueError(
            f"{address} is not a loopback address, so it needs TLS: give --tls-cert and --tls-key"
        )
