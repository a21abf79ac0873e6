"""A data check as one self-contained page. It holds subject ids, so it must stay at the site."""

import math
from collections.abc import Sequence
from typing import Any

from fedmdd_common.arrays import Floats
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.reports import charts
from fedmdd_common.reports.charts import Chart
from fedmdd_common.reports.evaluation import render_findings
from fedmdd_common.reports.rendering import render_template
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.signal import Signal
from fedmdd_common.storage import cache

_MAX_CURVES_PER_CLASS = 100
_LOG_AXIS: dict[str, Any] = {"type": "log", "tickvals": [100, 200, 500, 1000, 2000, 5000]}


def render_data_check(check: Any, overview: object, problems: Sequence[object]) -> str:
    """Return the page of a `fedmdd.DataCheck`, given its overview table and its problems with short paths."""
    signals = [
        signal for name, signal in SIGNALS.items() if any(name in prepared.setup for prepared in check.people)
    ]
    return render_template(
        "data_check.html",
        check=check,
        overview=overview,
        problems=problems,
        signals=signals,
        cohort=render_findings(None, check.description, None),
        spectra=[
            _build_spectrum_chart(check, signal, signal.spectrum_frequencies_hz)
            for signal in signals
            if signal.spectrum_frequencies_hz is not None
        ],
    )


def _build_spectrum_chart(check: Any, signal: Signal[Any], frequencies_hz: Floats) -> Chart:
    """Return a chart of each subject's power spectrum of `signal`, grouped by class."""
    spectra_by_class = {}
    for label, name in enumerate(check.study.classes):
        subjects = [
            prepared
            for prepared in check.people
            if prepared.label == label and signal.name in prepared.windows
        ]
        if subjects:
            spectra_by_class[name] = {
                prepared.subject.id: _load_spectrum(prepared, signal.name)
                for prepared in subjects[:_MAX_CURVES_PER_CLASS]
            }
    x_axis = charts.create_axis("Frequency (Hz)", **(_LOG_AXIS if frequencies_hz[-1] > 1000 else {}))
    return (
        f"Spectra of the {signal.title}",
        charts.plot_curve_groups(
            spectra_by_class, frequencies_hz.round(1).tolist(), x_axis, "Relative power (dB)"
        ),
        f"Each subject's first recording, unfiltered, for up to {_MAX_CURVES_PER_CLASS} subjects per class. "
        "Thick lines are their medians. "
        "A difference at the mains frequency or at a filter's cutoff comes from the equipment.",
    )


def _load_spectrum(prepared: PreparedSubject, signal: str) -> list[float | None]:
    """Return the cached spectrum, in dB, of the subject's first recording. Non-finite values are None."""
    powers_db = cache.require_arrays(prepared.cache_keys[signal][0], "recording_spectrum")[0].tolist()
    return [round(power, 2) if math.isfinite(power) else None for power in powers_db]
