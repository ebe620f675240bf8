"""Authentication and security headers, applied to every request."""

import re
import secrets

import anyio
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rotex_cli.web.responses import make_error_response

# Any port is allowed, because a tunnel may change it. Other host names permit DNS rebinding.
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
DEFAULT_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
DRAIN_TIMEOUT_SECONDS = 10  # for discarding the unread body of a rejected upload


class AuthMiddleware:
    """Checks the Host header and the token.

    The token is never a cookie, which a browser would send to every port of this machine.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    def _check_request(self, request: Request) -> Response | None:
        """Return the error response for an unauthorized request, or None."""
        if not LOOPBACK_HOST.fullmatch(request.headers.get("host", "")):
            return make_error_response(403, "the Host header must be 127.0.0.1 or localhost")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        # A module's relative imports keep its path but not its query string.
        static_path = re.match("/static/([^/]+)/", request.scope["path"])
        candidates = [
            bearer.strip() if scheme.lower() == "bearer" else "",
            request.query_params.get("token", ""),
            static_path[1] if static_path else "",
        ]
        if any(secrets.compare_digest(token.encode(), self._token) for token in candidates):
            return None
        message = "the token is missing or invalid; use the one that `rotex serve` printed"
        return make_error_response(401, message)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = scope["method"] == "POST"

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            elif has_unread_body and not message.get("more_body"):
                # Closing while the client is sending would reset the connection and lose the error.
                await send({**message, "more_body": True})
                with anyio.move_on_after(DRAIN_TIMEOUT_SECONDS):
                    while has_unread_body:
                        await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        app = self._check_request(Request(scope)) or self._app
        await app(scope, receive_message, send_message)
