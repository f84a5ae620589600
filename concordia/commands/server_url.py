"""Validate the URL at which a drill's server will listen."""

import re
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from concordia.errors import RequestRejectedError

_CONNECT_TIMEOUT = 5.0


def normalize_url(text: str) -> str:
    """The http://HOST:PORT in `text`, which can lack the scheme or end in / or an API path."""

    def create_error(problem: str) -> RequestRejectedError:
        return RequestRejectedError(
            f"--url {text!r} {problem}: expected a URL like http://127.0.0.1:8000"
        )

    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise create_error("has an invalid host or port") from None
    if parts.scheme != "http":
        raise create_error(f"has the scheme {parts.scheme!r}")
    if not host or host.isdigit():
        raise create_error("has no host")
    if port == 0 or not re.fullmatch(r"[\w.:-]+", host, re.ASCII):
        raise create_error("has an invalid host or port")
    if "@" in parts.netloc or parts.query or not re.fullmatch(r"/*(v1(/.*)?)?", parts.path):
        raise create_error("has more than a host and a port")
    return f"http://{f'[{host}]' if ':' in host else host}:{port or 80}"


def require_unused_address(url: str) -> None:
    """Raise `RequestRejectedError` unless `url` names this machine and an unused port."""
    parts = urlsplit(url)
    try:
        addresses = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise RequestRejectedError(f"--url: cannot resolve {parts.hostname!r}: {error}") from None
    is_local = False
    for family, *_, address in addresses:
        with suppress(OSError), socket.socket(family) as probe:
            probe.bind((address[0], 0))  # fails for another machine's address
            is_local = True
            probe.settimeout(_CONNECT_TIMEOUT)
            with suppress(TimeoutError):  # a listener whose backlog is full
                probe.connect(address)
            raise RequestRejectedError(
                f"something already listens at {url}, and the drill only loads a server that it "
                "starts: stop that one, or give the command and --url another port"
            )
    if not is_local:
        raise RequestRejectedError(
            f"--url: {parts.hostname!r} is not this machine, where the server will run"
        )
