"""Reading and writing of TOML settings files, with errors that name the key and its allowed values."""

import difflib
import logging
import re
import textwrap
import tomllib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from fedmdd_common.errors import FedmddError

MAX_BYTES = 100_000
_MAX_KEY_DEPTH = 32
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?<![\w\\-])(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{_MAX_KEY_DEPTH}}}")
# Tried in this order, the strictest first. Statistical detectors misread short files, even in UTF-8.
ENCODINGS = ("utf-8", "gb2312", "cp1252")


class Section(BaseModel):
    """A TOML table of settings. An unknown key is an error, so a misspelling never selects a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def get_key_types(cls) -> dict[str, Any]:
        """Return the type annotation of each key that this table allows."""
        return {name: field.annotation for name, field in cls.model_fields.items()}


S = TypeVar("S", bound=Section)


def decode_text(content: bytes, encodings: tuple[str, ...] = ENCODINGS) -> tuple[str, str]:
    """Return the text of `content` and the encoding that was used.

    A byte-order mark decides the encoding. Without one, `encodings` are tried in order.
    """
    from bs4 import UnicodeDammit

    logging.getLogger("bs4.dammit").disabled = True  # it logs a warning for an empty file
    decoded = UnicodeDammit(content, user_encodings=encodings)
    return decoded.unicode_markup or "", decoded.original_encoding or encodings[0]


def parse_toml(content: bytes, source: str) -> dict[str, Any]:
    """Return the TOML values in `content`.

    Raises `FedmddError`, naming `source`, if `content` is too large or is not valid TOML.
    """
    if len(content) > MAX_BYTES:
        raise FedmddError(f"{source} is larger than the limit of {MAX_BYTES:,} bytes for a settings file.")
    if _DEEP_KEY.search(text := decode_text(content)[0]):  # tomllib's memory is quadratic in a key's depth
        raise FedmddError(
            f"{source} has a key that is nested deeper than the limit of {_MAX_KEY_DEPTH} levels."
        )
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:  # a huge integer raises a plain ValueError
        raise FedmddError(f"{source} is not valid TOML: {error}") from error


def parse_nonempty_toml(content: bytes, source: str) -> dict[str, Any]:
    """Return the TOML values in `content`, rejecting a file with neither a value nor a comment.

    It is for a file whose keys are all optional, where a failed save must not silently restore the defaults.
    Raises `FedmddError`, naming `source`, for such a file or as `parse_toml` does.
    """
    if not (values := parse_toml(content, source)) and b"#" not in content:
        raise FedmddError(f"{source} is empty. Restore it, or write `# defaults` in it to use the defaults.")
    return values


def read_toml(path: Path, parse: Callable[[bytes, str], dict[str, Any]] = parse_toml) -> dict[str, Any]:
    """Return the values of the TOML file at `path`, as `parse` reads them from its size-limited content."""
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), str(path))


def format_documented_toml(section: Section) -> str:
    """Return `section` as TOML, with each key's description in a comment above it.

    A key whose value is None appears as a commented-out example.
    """
    return "\n".join(_format_section(type(section), section.model_dump(mode="json"), table_name=""))


def _format_section(section_class: type[Section], values: dict[str, Any], table_name: str) -> Iterator[str]:
    """Yield the documented TOML of each key in `values`, which belong to the table `table_name`."""
    for key in sorted(values, key=lambda key: isinstance(values[key], dict)):  # tables come last
        value, annotation = values[key], section_class.get_key_types()[key]
        if isinstance(annotation, type) and issubclass(annotation, Section):
            yield f"[{key}]"
            yield from _format_section(annotation, value, table_name=key)
            continue
        field = section_class.model_fields[key]
        choices = f" One of {', '.join(get_args(annotation))}." if get_origin(annotation) is Literal else ""
        comment = "".join(f"# {line}\n" for line in textwrap.wrap((field.description or "") + choices, 98))
        if value is None:
            yield comment + "".join(f"# {tomli_w.dumps({key: example})}" for example in field.examples or ())
        else:
            yield comment + tomli_w.dumps(
                {table_name: {key: value}} if isinstance(value, dict) else {key: value}
            )


def create_choice_validator(names: Collection[str]) -> AfterValidator:
    """Return a pydantic validator that accepts only members of `names`, which may grow after this call."""

    def validate_name(name: str) -> str:
        if name not in names:
            raise ValueError(f"must be one of {', '.join(map(repr, names))}, not {name!r:.60}.")
        return name

    return AfterValidator(validate_name)


def validate_settings(section_class: type[S], values: dict[str, Any], source: str) -> S:
    """Return `values` as a `section_class`, or raise `FedmddError` that lists each error in `source`."""
    try:
        return section_class.model_validate(values)
    except ValidationError as error:
        error_lines = "\n".join(
            f"  {_describe_validation_error(section_class, detail)}" for detail in error.errors()
        )
        raise FedmddError(f"{source} has invalid settings:\n{error_lines}") from error


def _describe_validation_error(section_class: type[Section], detail: ErrorDetails) -> str:
    """Return one line for the pydantic error `detail`, with the key and what it allows."""
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] == "extra_forbidden":
        allowed_names = _get_allowed_keys(section_class, detail["loc"][:-1])
        close_matches = difflib.get_close_matches(str(detail["loc"][-1]).lower(), allowed_names, n=1)
        hint = f" Did you mean {close_matches[0]}?" if close_matches else ""
        return f"{key}: unknown key.{hint} Allowed here: {', '.join(allowed_names)}."
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}".removeprefix(": ")
    if detail["type"] == "missing":
        return f"{key}: this key is required."
    return f"{key}: {detail['msg']}, not {format_short_repr(detail['input'])}."


def format_short_repr(value: object) -> str:
    """Return the repr of `value`, truncated to 60 characters."""
    try:
        return f"{value!r:.60}"
    except ValueError:  # Python cannot format an integer of thousands of digits
        return "a number too large to print"


def _get_allowed_keys(section_class: type[Section], table_path: tuple[int | str, ...]) -> list[str]:
    """Return the keys allowed in the nested table at `table_path` under `section_class`."""
    for name in table_path:
        annotation = section_class.get_key_types()[str(name)]
        section_class = next(
            candidate
            for candidate in (annotation, *get_args(annotation))
            if isinstance(candidate, type) and issubclass(candidate, Section)
        )
    return list(section_class.get_key_types())
