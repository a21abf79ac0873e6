"""The base class of typed records that are stored or shown as JSON: events, cards, summaries, metrics."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


def create_optional_field() -> Any:
    """Return a pydantic field that defaults to None and is omitted from the JSON while it is None."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Record(BaseModel):
    """An immutable, validated record whose floats are finite."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def to_json(self) -> dict[str, Any]:
        """Return the record as JSON-compatible values, as the commands print it with --json."""
        return self.model_dump(mode="json")
