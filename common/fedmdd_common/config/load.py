"""Loading studies from presets and TOML files, and formatting them as TOML."""

import os
from pathlib import Path
from typing import Any

import tomli_w

from fedmdd_common.config.study import Study, merge_settings
from fedmdd_common.errors import FedmddError
from fedmdd_common.settings import parse_nonempty_toml, read_toml, validate_settings

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}


def load_study(file_or_preset: str | Path | None = None) -> Study:
    """Return the study in the TOML file or preset `file_or_preset`, or the default study for None.

    A preset takes precedence over a file of the same name. Raises FedmddError if it is neither, or if a
    setting is invalid.
    """
    name = str(file_or_preset or "default")
    path = PRESETS.get(name.lower(), Path(name))
    if not path.is_file():
        raise FedmddError(f"The study {name} is neither a file nor a preset ({', '.join(PRESETS)}).")
    values = read_toml(path, parse_nonempty_toml)
    return parse_study({"name": os.fsencode(path.stem).decode(errors="replace")[:80]} | values, name)


def parse_study(values: dict[str, Any], source: str) -> Study:
    """Return the study that the TOML `values` define, on top of the preset that their `preset` key names.

    Raises FedmddError, naming `source`, if a setting is invalid.
    """
    return validate_settings(Study, _merge_with_preset(values, source), source)


def format_study_toml(study: Study) -> str:
    """Return every setting of `study` that is not None, as TOML."""
    return tomli_w.dumps(study.model_dump(mode="json", exclude_none=True))


def _merge_with_preset(values: dict[str, Any], source: str) -> dict[str, Any]:
    """Return `values` merged over the preset that they name, which may itself name a preset."""
    overrides = dict(values)
    if (preset := str(overrides.pop("preset", "default")).lower()) not in PRESETS:
        raise FedmddError(f"{source}: preset must be one of {', '.join(PRESETS)}, not {preset!r}.")
    return (
        overrides
        if preset == "default"
        else merge_settings(_merge_with_preset(read_toml(PRESETS[preset]), source), overrides)
    )
