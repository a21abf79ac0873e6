"""A subject whose recordings have been turned into features."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import get_signal_name, is_summary_input
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Subject

_V = TypeVar("_V")


@dataclass(frozen=True)
class PreparedSubject:
    """A subject's label and features. Each dictionary is keyed by signal, and has only usable signals."""

    subject: Subject  # listing only the recordings that were usable
    label: int | None  # index into the study's classes
    windows: dict[str, Floats]  # float32 (n_windows, n_frames, n_features)
    recorded_seconds: dict[str, float]
    usable_seconds: dict[str, float]
    fingerprints: frozenset[str]  # a digest of each recording's samples, or else of the table row
    cache_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)  # one for each usable recording
    setup: dict[str, dict[str, str]] = field(default_factory=dict)  # recording setup, such as the rate
    setup_metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # numeric, such as mains hum
    summaries: dict[str, Floats] = field(default_factory=dict)  # float32 (n_segments, 1, n_features)
    score: float | None = None  # the regression target
    recording_day: int | None = None  # the ordinal of the table's date, or else of the earliest header's

    def keep_signals(self, signals: Collection[str]) -> "PreparedSubject":
        """Return a copy with only the recordings and features of `signals`. `fingerprints` is unchanged."""

        def filter_by_signal(values: dict[str, _V]) -> dict[str, _V]:
            return {signal: value for signal, value in values.items() if signal in signals}

        return replace(
            self,
            subject=replace(self.subject, recordings=filter_by_signal(self.subject.recordings)),
            windows=filter_by_signal(self.windows),
            recorded_seconds=filter_by_signal(self.recorded_seconds),
            usable_seconds=filter_by_signal(self.usable_seconds),
            cache_keys=filter_by_signal(self.cache_keys),
            setup=filter_by_signal(self.setup),
            setup_metrics=filter_by_signal(self.setup_metrics),
            summaries=filter_by_signal(self.summaries),
        )

    def get_adapted_windows(self, input_name: str, fitted: FittedStudy, *, augment: bool = False) -> Floats:
        """Return the subject's windows (n_windows, n_frames, n_features) for the input `input_name`.

        If the signal's `Adaptation` (its extraction steps that are deferred to a run) is enabled, it is
        applied with the federation-wide statistics in `fitted`, and with data augmentation if `augment`.
        Summary inputs are returned unchanged.
        """
        signal = get_signal_name(input_name)
        if is_summary_input(input_name):
            return self.summaries[signal]
        adaptation, settings = SIGNALS[signal].adaptation, fitted.study.get_signal_settings(signal)
        if adaptation and adaptation.is_enabled(settings):
            reference = fitted.arrays.get(f"{signal}.reference")
            windows = adaptation.adapt_windows(self.cache_keys[signal], settings, reference, augment)
            if windows is not None:
                return windows
        return self.windows[signal]
