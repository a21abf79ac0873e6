"""Middleware that checks every request's authentication, origin and body size.

Against cross-site request forgery (CSRF), a state-changing request that is authenticated only by the cookie
must also carry a custom header. Security headers forbid cross-origin resources and framing.
"""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedmdd_common.settings import MAX_BYTES
from fedmdd_common.web.tokens import SESSION_SECONDS, Tokens, compute_token_digest, is_equal_to_secret
from fedmdd_common.web.users import User

# A cross-origin page can set a custom header only with CORS permission, which the dashboard never grants.
CSRF_HEADER = "X-Fedmdd-Page"
_SECURITY_HEADERS = {
    # Plotly styles its charts inline, and draws a heat map as a data: image.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

MAX_MODEL_BYTES = 64_000_000  # a default policy allows 40 MB of weights
_ERROR_PAGE_TEMPLATE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><title>fedmdd</title>'
    '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
    '<meta name="color-scheme" content="light dark">'
    '<body style="font: 16px/1.5 system-ui; max-width: 34rem; margin: 2rem auto; padding: 1rem">'
    "<h1>fedmdd</h1><p>{}</p>"
)


_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class AccessRules:
    """Who may use one web application."""

    owner: User  # the holder of the login token
    login_hint: str  # where to get a login link
    find_user: Callable[[str], User | None] = lambda token_digest: None  # any further users
    is_encrypted: bool = False  # if so, the session cookie is Secure
    # If so, it refuses another Host, as after DNS rebinding, and any request from another origin's page.
    is_loopback_only: bool = False


class AuthMiddleware:
    """ASGI middleware that authenticates requests to `app`, handles login and logout, and limits body size.

    It adds security headers to every response. The app finds the `User` in `scope["user"]`.
    """

    def __init__(self, app: ASGIApp, tokens: Tokens, rules: AccessRules) -> None:
        self._app = app
        self._tokens = tokens
        self._rules = rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        response = self._intercept_request(Request(scope)) if scope["type"] == "http" else None
        await (response or self._app)(scope, receive, send_with_security_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Check the authentication, CSRF header and body size of `request`, and handle login and logout.

        Returns the rejection, login or logout response, or None to pass the request to the app. GET /healthz
        is not checked.
        """
        path, headers = request.scope["path"], request.headers
        is_safe_method = request.method in ("GET", "HEAD")
        if self._rules.is_loopback_only and not _is_local_request(request):
            return _create_rejection_response(
                request, 403, "This request names another host, or came from another site's page."
            )
        if is_safe_method and path == "/healthz" and not self._rules.is_loopback_only:
            return None
        if is_safe_method and path == "/login":
            return self._handle_login(request)
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        user = self._find_user(compute_token_digest(token)) if scheme.lower() == "bearer" else None
        if is_safe_method and path == "/metrics" and is_equal_to_secret(token, self._tokens.metrics):
            user = User("metrics", "viewer")
        if not user:
            token_digest = self._tokens.read_session(request.cookies.get(self._tokens.cookie_name, ""))
            if not (user := self._find_user(token_digest) if token_digest else None):
                return _create_rejection_response(
                    request, 401, f"You are not logged in. {self._rules.login_hint}"
                )
            is_same_origin = (
                CSRF_HEADER in headers and headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
            )
            if not (is_safe_method or is_same_origin):
                return _create_rejection_response(
                    request, 403, "This request did not come from one of fedmdd's own pages."
                )
        request.scope["user"] = user
        if "Transfer-Encoding" in headers:
            return _create_rejection_response(request, 411, "Send the request with a Content-Length.")
        max_body_bytes = MAX_MODEL_BYTES if path == "/api/scores" else MAX_BYTES
        if int(headers.get("Content-Length", 0)) > max_body_bytes:
            return _create_rejection_response(
                request, 413, f"The request body is larger than the limit of {max_body_bytes:,} bytes."
            )
        if path == "/logout" and request.method == "POST":
            response = JSONResponse({})
            response.delete_cookie(self._tokens.cookie_name)
            return response
        return None

    def _find_user(self, token_digest: str) -> User | None:
        is_owner = is_equal_to_secret(token_digest, compute_token_digest(self._tokens.login))
        return self._rules.owner if is_owner else self._rules.find_user(token_digest)

    def _handle_login(self, request: Request) -> Response:
        """Return a redirect that sets the session cookie, or 401 if the `token` parameter is invalid."""
        if not self._find_user(token_digest := compute_token_digest(request.query_params.get("token", ""))):
            return _create_rejection_response(
                request, 401, f"This login link is invalid or out of date. {self._rules.login_hint}"
            )
        response = RedirectResponse("/", 303)  # the redirect removes the token from the address bar
        cookie_name, session = self._tokens.cookie_name, self._tokens.create_session_cookie(token_digest)
        response.set_cookie(
            cookie_name, session, SESSION_SECONDS, httponly=True, secure=self._rules.is_encrypted
        )
        return response


def _is_local_request(request: Request) -> bool:
    """Return whether `request` names a loopback host and, unless it is a login, has no foreign origin."""
    host, headers = request.headers.get("Host", ""), request.headers
    is_own_page = headers.get("Origin", "null") in ("null", f"http://{host}") and headers.get(
        "Sec-Fetch-Site", "none"
    ) in ("none", "same-origin")
    # A login link may be followed from a mail or chat page, and redirects to the first page.
    is_entry = (
        request.method == "GET"
        and request.scope["path"] in ("/", "/login")
        and headers.get("Sec-Fetch-Dest") == "document"
    )
    return re.sub(r":\d+$", "", host).strip("[]") in _LOOPBACK_HOSTS and (is_own_page or is_entry)


def is_html_request(request: Request) -> bool:
    """Return whether the Accept header of `request` includes text/html."""
    return "text/html" in request.headers.get("Accept", "")


def _create_rejection_response(request: Request, status_code: int, message: str) -> Response:
    """Return an error response with `message`: HTML if `request` accepts it, or else JSON."""
    headers = {"WWW-Authenticate": "Bearer"} if status_code == 401 else {}
    if is_html_request(request):
        return HTMLResponse(_ERROR_PAGE_TEMPLATE.format(html.escape(message)), status_code, headers)
    return JSONResponse({"error": message}, status_code, headers)
