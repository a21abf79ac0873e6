"""The jobs that the dashboard and `POST /api/runs` can start, with their options as JSON Schema."""

from dataclasses import dataclass
from typing import Any

from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.jobs.definition import get_job_definition


@dataclass(frozen=True)
class JobForm:
    """The name, title and option schemas that a form needs to start one job."""

    name: str
    title: str
    options: dict[str, dict[str, Any]]  # each option's schema, by name


def list_job_forms() -> list[JobForm]:
    """Return a form for each registered job that needs no model."""
    forms = []
    for name in JOBS:
        if not (definition := get_job_definition(name)).needs_model:
            schemas = definition.options.model_json_schema()["properties"]
            # An optional field's schema is a choice between its type, which comes first, and null.
            properties = {key: schema.pop("anyOf", [{}])[0] | schema for key, schema in schemas.items()}
            forms.append(JobForm(name, definition.title, properties))
    return forms
