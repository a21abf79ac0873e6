"""The argument types that the Python API's functions share, and their validation."""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import Field, InstanceOf, PlainValidator, TypeAdapter, ValidationError

from fedmdd_common.config.load import load_study, parse_study
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError, OptionError, describe_os_error
from fedmdd_common.settings import format_short_repr

_P = ParamSpec("_P")
_R = TypeVar("_R")

PathLike = Annotated[str | os.PathLike[str], PlainValidator(lambda value: parse_path_argument(value))]
# A preset name, a study file's path, a dictionary of study settings, or a `Study`. None is the default study.
StudyLike = str | Path | dict[str, Any] | InstanceOf[Study] | None
SiteCount = Annotated[int, Field(ge=1, le=1000)]
Prevalence = Annotated[float, Field(gt=0, lt=1)]
FoldCount = Annotated[int, Field(ge=2)]
RepeatCount = Annotated[int, Field(ge=1, le=1000)]
WorkerCount = Annotated[int, Field(ge=1, le=256)]


def parse_path_argument(value: object) -> Path:
    """Return `value` as a `Path` with `~` expanded. Raise `FedmddError` if it is empty or not a path."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise FedmddError(f"{reprlib.repr(value)} is not a path.")
    return Path(value).expanduser()


def validate_arguments(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorate `function` to validate each argument against its annotation, raising `OptionError` if invalid.

    An argument of None selects the parameter's default. An `OSError` is re-raised as `FedmddError`.
    """
    signature = inspect.signature(function)
    get_adapter = functools.cache(lambda name: TypeAdapter(signature.parameters[name].annotation))

    @functools.wraps(function)
    def call_with_validation(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        bound = signature.bind(*arguments, **keywords)
        for name, value in list(bound.arguments.items()):
            if value is None and signature.parameters[name].default is not signature.empty:
                del bound.arguments[name]
                continue
            try:
                bound.arguments[name] = get_adapter(name).validate_python(value)
            except ValidationError as error:
                raise OptionError(
                    name, f"{error.errors()[-1]['msg']}. It is {format_short_repr(value)}."
                ) from None
        try:
            return function(*bound.args, **bound.kwargs)
        except OSError as error:
            raise FedmddError(describe_os_error(error)) from error

    return call_with_validation


def resolve_study(study: StudyLike, *, seed: int | None = None, rounds: int | None = None) -> Study:
    """Convert `study` to a `Study`, overriding its seed and round count with those that are not None."""
    if isinstance(study, dict):
        study = parse_study(study, "The study")
    elif not isinstance(study, Study):
        study = load_study(study)
    return study.copy_with_changes(seed=seed, federation={"rounds": rounds})
