"""The Jinja environment and static assets of reports and dashboard views.

A page's template extends "frame.html" and imports macros from "parts.html".
"""

import functools
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from fedmdd_common import formatting
from fedmdd_common.statistics.titles import get_metric_title
from fedmdd_common.tasks import get_task

ASSETS = ("pages.css", "plotly.min.js", "charts.js")
_PACKAGE_DIRECTORY = Path(__file__).parent


@functools.cache
def read_asset(name: str) -> str:
    """Return the text of `name`, one of `ASSETS`. A report inlines it, and the dashboard serves it."""
    if name == "plotly.min.js":
        from plotly.offline import get_plotlyjs  # slow to import

        return str(get_plotlyjs())
    return (_PACKAGE_DIRECTORY / "static" / name).read_text(encoding="utf-8")


def format_code_spans(text: str) -> Markup:
    """Return `text` escaped as HTML, with each span between backticks as a <code> element."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


@functools.cache
def get_template_environment(*directories: Path) -> Environment:
    """Return the cached, autoescaping Jinja environment for `directories` and the shared templates."""
    environment = Environment(
        loader=FileSystemLoader([*directories, _PACKAGE_DIRECTORY / "templates"]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= formatting.FILTERS | {
        "measure": get_metric_title,
        "task": get_task,
        "code": format_code_spans,
    }
    environment.globals["inline"] = lambda name: Markup(read_asset(name))
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def render_template(template_name: str, **values: Any) -> Markup:
    """Render a template of the reports: a whole page, or a fragment that the dashboard shows too."""
    return Markup(get_template_environment().get_template(template_name).render(values))


def render_report_page(title: str, content: Markup, *, synthetic: bool) -> str:
    """Return a self-contained HTML page of `title` and `content`, with a notice if `synthetic`."""
    return str(render_template("page.html", title=title, content=content, synthetic=synthetic))
