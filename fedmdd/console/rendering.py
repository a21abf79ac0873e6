"""What every route of the console needs: its workspace, and rendering a page."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request, Response

from fedmdd.console.workspace import Workspace
from fedmdd_common.web.pages import render_page


async def _get_workspace(request: Request) -> Workspace:
    workspace: Workspace = request.app.state.workspace
    return workspace


WorkspaceDependency = Annotated[Workspace, Depends(_get_workspace)]


def render_console_page(
    request: Request, template_name: str, status_code: int = 200, **context: Any
) -> Response:
    """Render the console's `template_name` with the variables in `context`."""
    template_path = Path(__file__).parent / "templates" / template_name
    return render_page(
        request, template_path, status_code, context | {"workspace": request.app.state.workspace}
    )
