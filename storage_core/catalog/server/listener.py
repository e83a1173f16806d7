"""Listening for requests."""

import os
import socket
import ssl
from dataclasses import dataclass, field

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from storage_core.catalog.folder import Folder
from storage_core.catalog.rest.access import TOKEN
from storage_core.catalog.server.app import application, log
from storage_core.catalog.server.guard import MAX_BODY_BYTES, is_loopback
from storage_core.errors import InvalidInput, Unavailable

SHORTEST_TOKEN = 16
_MAX_HEADER_BYTES = 32 << 10
_LAST_REQUESTS_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Where a server listens, and for whom. Port 0 is any free one."""

    host: str = "127.0.0.1"
    port: int = 0
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    max_body_bytes: int = MAX_BODY_BYTES
    certificate: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        make = f"Put one in {TOKEN} or a --token-file; `openssl rand -hex 32` makes one."
        tokens = [token for token in (self.token, self.read_token) if token is not None]
        if not tokens and not is_loopback(self.host):
            raise InvalidInput(f"Other machines can reach {self.host!r}, so the server needs a token. {make}")
        if any(len(token) < SHORTEST_TOKEN for token in tokens):
            raise InvalidInput(f"A token of under {SHORTEST_TOKEN} characters can be guessed. {make}")
        if len(set(tokens)) < len(tokens):
            raise InvalidInput("The token that only reads is the same as the one that writes. Make another.")
        if self.key and not self.certificate:
            raise InvalidInput("A TLS key needs its certificate. Give --tls-cert too.")


class Server:
    """Listens from its creation, so `url` can be handed out before `run` answers."""

    def __init__(self, folder: Folder, settings: Settings) -> None:
        app = application(
            folder,
            token=settings.token,
            read_token=settings.read_token,
            max_body_bytes=settings.max_body_bytes,
        )
        config = uvicorn.Config(
            _logged(app),
            loop="asyncio",
            http="h11",  # the other parser puts no limit on headers
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=False,  # which would show query strings
            # Longer than most proxies keep an idle connection, so that none is closed under a request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS,
            ssl_certfile=settings.certificate,
            ssl_keyfile=settings.key,
            ssl_keyfile_password="" if settings.certificate else None,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise InvalidInput(
                f"The TLS certificate or key cannot be used: {error.strerror}. "
                "Give PEM files with no password."
            ) from None
        self._server, self._socket = uvicorn.Server(config), _listen(settings.host, settings.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http{'s' * bool(settings.certificate)}://{f'[{host}]' if ':' in host else host}:{port}"

    def run(self) -> None:
        """Answer until `stop`, or on the main thread a signal. Requests under way are finished first."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._server.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    host = "127.0.0.1" if host.lower() == "localhost" else host  # whatever the hosts file says
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise Unavailable(f"Cannot listen on port {port} of {host}: {error.strerror}.") from None
    # Connections inherit it. Without, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _logged(app: ASGIApp) -> ASGIApp:
    """Log each change and each refusal, with no header, query or body."""

    async def logging_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def logging_send(message: Message) -> None:
            status = message.get("status")
            if status and (scope["method"] not in ("GET", "HEAD") or status not in (200, 204, 404)):
                peer, path = (scope.get("client") or "-")[0], scope["raw_path"].decode("latin-1")
                log.info("%s %s %r %d", peer, scope["method"], path[:500], status)
            await send(message)

        await app(scope, receive, logging_send)

    return logging_app
