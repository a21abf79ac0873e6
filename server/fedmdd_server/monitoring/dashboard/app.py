"""Construction and serving of the dashboard's ASGI application."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI

from fedmdd_common import __version__
from fedmdd_common.web import pages
from fedmdd_common.web.auth_middleware import AccessRules, AuthMiddleware
from fedmdd_common.web.endpoint import Endpoint
from fedmdd_common.web.tokens import Tokens
from fedmdd_common.web.users import User
from fedmdd_server.monitoring.dashboard import actions, api, metrics, views
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.users import UserRegistry

_NICE_INCREMENT = 5
_LOGIN_HINT = (
    "The token may be wrong or revoked. Use your own, or get the administrator's link with `fedmdd server "
    "link`."
)


def create_app(
    monitor: Monitor, tokens: Tokens, *, read_only: bool = False, encrypted: bool = False
) -> AuthMiddleware:
    """Return the dashboard's ASGI application for `monitor`, authenticated with `tokens`.

    `read_only`, or a monitor without a server directory, disables the routes that change state. `encrypted`
    marks the session cookie as Secure.
    """
    app = FastAPI(
        title="fedmdd",
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,  # Swagger UI and ReDoc load their scripts from the internet
        redoc_url=None,
        redirect_slashes=False,
        lifespan=_limit_handler_threads,
    )
    app.state.monitor = monitor
    app.state.read_only = read_only or monitor.home is None
    for module in (api, actions, metrics, views, pages):
        app.include_router(module.router)
    actions.add_start_route(app)
    pages.add_error_handlers(app, views.render_template_response)
    find_user = UserRegistry(monitor.home).find_user if monitor.home else lambda token_digest: None
    return AuthMiddleware(
        app, tokens, AccessRules(User("dashboard", "admin"), _LOGIN_HINT, find_user, encrypted)
    )


def serve_dashboard(
    monitor: Monitor, tokens: Tokens, endpoint: Endpoint, listener: socket.socket, *, read_only: bool = False
) -> None:
    """Serve the dashboard on `listener` until interrupted, with the TLS settings of `endpoint`.

    Lowers the priority of this process, so that training rounds take precedence on a busy CPU.
    """
    app = create_app(monitor, tokens, read_only=read_only, encrypted=endpoint.is_encrypted)
    if hasattr(os, "nice"):
        os.nice(_NICE_INCREMENT)
    pages.serve_application(app, endpoint, listener)


@asynccontextmanager
async def _limit_handler_threads(_: FastAPI) -> AsyncIterator[None]:
    """Limit the thread pool of the route handlers to one thread.

    The monitor then needs no lock, and the dashboard uses at most one core however many pages are open.
    """
    current_default_thread_limiter().total_tokens = 1
    yield
