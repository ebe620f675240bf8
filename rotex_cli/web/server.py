"""The routes, and the server that runs them."""

import os
import re
import secrets
import socket
from collections.abc import Callable
from importlib import resources

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from rotex_cli.api.index import Index
from rotex_cli.errors import InvalidArgumentError, MissingMethodError, RotexError, describe_error
from rotex_cli.log import logger
from rotex_cli.web import api, collection, segmentation, views
from rotex_cli.web.middleware import AuthMiddleware
from rotex_cli.web.requests import format_shell_command
from rotex_cli.web.responses import make_error_response
from rotex_cli.web.service import Service, get_service

HOST = "127.0.0.1"
STATIC_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return make_error_response(error.status_code, error.detail)
    if isinstance(error, MissingMethodError):
        # The message's own command is relative to the server's working directory.
        methods = ["-m", ",".join(error.methods)] if error.methods else []
        arguments = ["rotex", "index", *methods, "--index", get_service(request).index.path]
        return make_error_response(400, str(error), command=format_shell_command(arguments))
    if isinstance(error, RotexError | ClientDisconnect):
        return make_error_response(400, str(error))
    message = (
        f"unexpected {type(error).__name__}: {describe_error(error)}; this is a fault in rotex"
    )
    logger.warning("%s", message)
    return make_error_response(500, message)


def create_application(index: Index, token: str, core_count: int | None = None) -> ASGIApp:
    static_directory = resources.files("rotex_cli.web") / "static"
    theme = resources.files("rotex_cli.reports") / "templates" / "look.css"
    static_files = {file.name: file.read_bytes() for file in [*static_directory.iterdir(), theme]}
    html = static_files.pop("index.html").replace(b"{token}", token.encode())

    async def get_page(request: Request) -> Response:
        return HTMLResponse(html)

    async def get_static_file(request: Request) -> Response:
        if (name := request.path_params["name"]) not in static_files:
            raise HTTPException(404)
        media_type = STATIC_MEDIA_TYPES.get(os.path.splitext(name)[1])
        return Response(static_files[name], media_type=media_type)

    routes = [
        Route("/", get_page),
        Route("/static/{token}/{name}", get_static_file),
        Route("/api/segment", api.handle_segment, methods=["GET", "POST"]),
        Route("/api/{command}", api.handle_command, methods=["GET", "POST"]),
        Route("/view/{command}", views.handle_view, methods=["GET", "DELETE"]),
        Route("/overview", collection.get_overview),
        Route("/uploads", collection.add_upload, methods=["POST"]),
        Route("/images/{id}", collection.get_image),
        Route("/images/{id}/metadata", collection.get_metadata),
        Route("/images/{id}/heat", collection.get_heat_map),
        Route("/images/{id}/segmentation", segmentation.segment_strokes, methods=["POST"]),
    ]
    error_types = HTTPException, RotexError, ClientDisconnect, Exception
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(error_types, _handle_error))
    app.state.service = Service(index, core_count)
    return AuthMiddleware(app, token)


def _get_token() -> str:
    token = os.environ.get("ROTEX_TOKEN") or secrets.token_hex(20)
    if not re.fullmatch("[A-Za-z0-9_-]{20,200}", token):
        raise InvalidArgumentError(
            "ROTEX_TOKEN must be 20 to 200 letters, digits, - or _; use a random value"
        )
    return token


def _open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise RotexError(f"cannot listen on port {port}: {reason}; try --port 0") from None
    # Connections inherit this option. Without it, Nagle's algorithm delays each body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve_index(
    index: Index, port: int, core_count: int | None, announce_url: Callable[[str], None]
) -> None:
    """Serve `index` until a signal stops the process.

    Args:
        port: The port on 127.0.0.1; 0 selects a free one.
        core_count: The number of cores for each request; all if None.
        announce_url: Called with the page's URL once the server accepts connections.
    """
    token = _get_token()
    with index:
        with index.catalog():
            pass  # report an invalid index now, instead of at the first request
        config = uvicorn.Config(
            create_application(index, token, core_count),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="critical",  # an access log would contain the token
            timeout_graceful_shutdown=1,
        )
        with _open_listener(port) as listener:
            announce_url(f"http://{HOST}:{listener.getsockname()[1]}/?token={token}")
            uvicorn.Server(config).run([listener])
