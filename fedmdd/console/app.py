"""Construction of the console's ASGI application."""

from fastapi import FastAPI

from fedmdd.console import governance, predictions, recordings, subjects, table
from fedmdd.console.rendering import render_console_page
from fedmdd.console.workspace import Workspace
from fedmdd_common.web import pages
from fedmdd_common.web.auth_middleware import AccessRules, AuthMiddleware
from fedmdd_common.web.tokens import Tokens
from fedmdd_common.web.users import User


def create_app(workspace: Workspace, tokens: Tokens) -> AuthMiddleware:
    """Return the console of `workspace`, for a browser on this machine that has the login of `tokens`."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.workspace = workspace
    for module in (subjects, recordings, table, governance, predictions, pages):
        app.include_router(module.router)
    pages.add_error_handlers(app, render_console_page)
    hint = "Open the link that `fedmdd node console` printed."
    return AuthMiddleware(
        app, tokens, AccessRules(User(workspace.user_name, "admin"), hint, is_loopback_only=True)
    )
