"""The attributes, other than the signals' features, that could be confounded with a subject's class."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fedmdd_common.config.covariates import BINARY_RANGE
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.signals import SIGNALS

PERIOD_KIND = "recording period"


@dataclass(frozen=True)
class Attribute:
    """One potential confound. Its name is public, and its values stay at the site."""

    kind: str
    name: str
    get_value: Callable[[PreparedSubject], str | float | None]  # None if unknown
    # How a class with higher, and with lower, values is described. None if sites need not share a direction.
    comparatives: tuple[str, str] | None = None


def list_attributes(study: Study, signals: Sequence[str]) -> list[Attribute]:
    """Return the attributes that are tested in a cohort of `study` with `signals`."""
    attributes = [
        Attribute("age", "age", lambda prepared: prepared.subject.age, ("are older", "are younger")),
        Attribute(
            "sex",
            "sex",
            lambda prepared: prepared.subject.sex,
            ("are more often male", "are more often female"),
        ),
        *(
            Attribute(
                "covariate",
                name,
                partial(_get_column, name),
                (f"more often have {name}", f"less often have {name}")
                if bounds == BINARY_RANGE
                else (f"are higher in {name}", f"are lower in {name}"),
            )
            for name, bounds in study.covariates
        ),
    ]
    recorded_signals = [SIGNALS[name] for name in signals if not SIGNALS[name].extract_from_table]
    for signal in recorded_signals:
        attributes += [
            Attribute("equipment", f"{signal.title} {key}", partial(_get_setup_value, signal.name, key))
            for key in (*signal.standard_setup_values, *signal.other_setup_keys)
        ]
        attributes.append(
            Attribute("duration", f"{signal.title} duration in seconds", partial(_get_duration, signal.name))
        )
    if len(signals) > 1:
        attributes.append(Attribute("signals recorded", "set of signals recorded", _get_signal_titles))
    return [*attributes, Attribute(PERIOD_KIND, PERIOD_KIND, lambda prepared: prepared.recording_day)]


def _get_column(name: str, prepared: PreparedSubject) -> float | None:
    value = prepared.subject.values.get(name, math.nan)
    return None if math.isnan(value) else value


def _get_setup_value(signal: str, key: str, prepared: PreparedSubject) -> str | float | None:
    return prepared.setup.get(signal, {}).get(key, prepared.setup_metrics.get(signal, {}).get(key))


def _get_duration(signal: str, prepared: PreparedSubject) -> float | None:
    """Return the recorded seconds of `signal` to two digits, so that rounding in an export is no finding."""
    seconds = prepared.recorded_seconds.get(signal)
    return seconds and float(f"{seconds:.2g}")


def _get_signal_titles(prepared: PreparedSubject) -> str:
    return " and ".join(SIGNALS[signal].title for signal in prepared.windows)
