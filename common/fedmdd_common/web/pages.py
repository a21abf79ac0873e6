"""Static files, page and error responses, and serving an application."""

import functools
import hashlib
import mimetypes
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from fedmdd_common.errors import FedmddError
from fedmdd_common.reports.rendering import ASSETS, get_template_environment, read_asset
from fedmdd_common.web.auth_middleware import is_html_request
from fedmdd_common.web.endpoint import Endpoint

router = APIRouter(include_in_schema=False)
_PACKAGE_DIRECTORY = Path(__file__).parent
_ASSET_PATHS = {path.name: path for path in (_PACKAGE_DIRECTORY / "static").iterdir()}


@router.get("/static/{name}")
def get_static_file(name: str) -> Response:
    """Return the script or style sheet `name` with immutable caching. Raises a 404 for an unknown name."""
    if name not in (*ASSETS, *_ASSET_PATHS):
        raise HTTPException(404, f"There is no static file {name!r:.60}.")
    headers = {"Cache-Control": "private, max-age=31536000, immutable"}
    return Response(_read_asset_bytes(name), headers=headers, media_type=mimetypes.guess_type(name)[0])


def render_page(request: Request, template_path: Path, status_code: int, context: dict[str, Any]) -> Response:
    """Render the template at `template_path` with `context`, as a response with an ETag.

    Returns 304 if the If-None-Match header of `request` equals that ETag.
    """
    environment = get_template_environment(template_path.parent, _PACKAGE_DIRECTORY / "templates")
    variables = {"path": request.scope["path"], "user": request.user, "get_asset_url": _get_asset_url}
    content = (
        environment.get_template(template_path.name).render(context | variables).encode(errors="replace")
    )
    etag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
    if request.headers.get("If-None-Match") == etag:
        return Response(status_code=304)
    return HTMLResponse(content, status_code, {"ETag": etag})


def create_download_response(content: bytes, filename: str, media_type: str) -> Response:
    """Return `content` as a download with the ASCII name `filename`."""
    return Response(content, 200, {"Content-Disposition": f'attachment; filename="{filename}"'}, media_type)


def add_error_handlers(app: FastAPI, render_template: Callable[..., Response]) -> None:
    """Make `app` answer an expected error with JSON, or with error.html through `render_template`."""

    def create_error_response(request: Request, error: Exception) -> Response:
        status_code, message = 400, str(error)
        if isinstance(error, HTTPException):
            status_code, message = error.status_code, error.detail
        elif isinstance(error, RequestValidationError):
            message = " ".join(f"{detail['loc'][-1]}: {detail['msg']}." for detail in error.errors())
        if is_html_request(request):
            return render_template(request, "error.html", status_code, message=message)
        return JSONResponse({"error": message}, status_code)

    for exception_type in (FedmddError, HTTPException, RequestValidationError):
        app.add_exception_handler(exception_type, create_error_response)


def serve_application(app: ASGIApp, endpoint: Endpoint, listener: socket.socket) -> None:
    """Serve `app` on `listener` until interrupted, with the TLS settings of `endpoint`."""
    config = uvicorn.Config(
        app,
        ssl_certfile=endpoint.certificate,
        ssl_keyfile=endpoint.key,
        log_level="error",
        access_log=False,  # it would contain the login token
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([listener])


@functools.cache
def _read_asset_bytes(name: str) -> bytes:
    return _ASSET_PATHS[name].read_bytes() if name in _ASSET_PATHS else read_asset(name).encode()


@functools.cache
def _get_asset_url(name: str) -> str:
    """Return the URL of the asset `name`. It includes a content hash, so browsers can cache it forever."""
    return f"/static/{name}?v={hashlib.sha256(_read_asset_bytes(name)).hexdigest()[:12]}"
