"""Where the token comes from, and comparing it. No message or log quotes it."""

import hashlib
import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from ._addresses import Address

VARIABLE = "EAGERLY_TOKEN"
_MAX_LENGTH = 1024


def default_file() -> Path:
    return Path.home() / ".eagerly" / "token"


def checked(token: str, source: str) -> str:
    if not isinstance(token, str) or not 0 < len(token.encode()) <= _MAX_LENGTH:
        raise ValueError(f"the token in {source} must be text of 1 to {_MAX_LENGTH} bytes")
    return token


def _read(path: Path) -> str:
    return checked(path.read_text("utf-8").strip(), str(path))


def _given(token: str | None) -> str | None:
    if token is not None:
        return checked(token.strip(), "`token` or --token-file")
    return checked(os.environ[VARIABLE].strip(), VARIABLE) if VARIABLE in os.environ else None


def for_server(token: str | None) -> tuple[str, Path | None]:
    """The token, and its file if it is a generated one. That is kept from one start to the next."""
    if (given := _given(token)) is not None:
        return given, None
    path = default_file()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        os.link(draft.name, path)  # so that workers which start together agree on one
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise PermissionError(f"other users can read or write {path}; delete it for a new token")
    return _read(path), path


def for_client(token: str | None, address: Address) -> str:
    """This machine's generated token is never sent to another."""
    if (given := _given(token)) is not None:
        return given
    if address.is_local and default_file().exists():
        return _read(default_file())
    raise PermissionError(f"the worker at {address} needs a token: pass one, or set {VARIABLE}")


def matches(given: str, token: str) -> bool:
    """In a time that tells neither the token's length nor how much of it was right."""
    first, second = (hashlib.sha256(text.encode()).digest() for text in (given, token))
    return hmac.compare_digest(first, second)
