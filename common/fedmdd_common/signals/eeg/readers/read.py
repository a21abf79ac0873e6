"""Reading an EEG recording in any supported format into the study's electrodes."""

from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np

from fedmdd_common import limits
from fedmdd_common.arrays import Array
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.signals.eeg.annotations import apply_marker_settings, compute_rest_mask, find_gap_onsets
from fedmdd_common.signals.eeg.readers import vendors
from fedmdd_common.signals.eeg.readers.brainvision import open_brainvision
from fedmdd_common.signals.eeg.readers.channels import normalize_electrode_name, select_channels
from fedmdd_common.signals.eeg.readers.edf import open_edf
from fedmdd_common.signals.eeg.readers.files import get_format_suffix
from fedmdd_common.signals.eeg.readers.modma import open_matlab
from fedmdd_common.signals.eeg.readers.quality import (
    PLAUSIBLE_MICROVOLTS,
    check_zero_padding,
    estimate_amplitude,
    find_flat_or_invalid_channels,
    find_hum_only_channels,
    find_overwhelming_artefacts,
    find_segments,
    find_valid_samples,
)
from fedmdd_common.signals.eeg.readers.raw import open_mne_raw
from fedmdd_common.signals.eeg.readers.sidecars import apply_bids_sidecars
from fedmdd_common.signals.eeg.readers.source import EegSource, Traces
from fedmdd_common.signals.eeg.readers.text import open_text
from fedmdd_common.signals.eeg.settings import (
    CANDIDATE_CHANNELS,
    MIN_AVERAGE_REFERENCE_CHANNELS,
    REFERENCE_SCHEMES,
    TEN_TWENTY_CHANNELS,
    EegSettings,
)
from fedmdd_common.signals.recording import Diagnostics, Recording

_OPENERS_BY_SUFFIX = {
    ".edf": open_edf,
    ".bdf": open_edf,
    ".vhdr": open_brainvision,
    ".set": vendors.open_eeglab,
    ".fif": vendors.open_fif,
    ".fif.gz": vendors.open_fif,
    ".raw": vendors.open_egi,
    ".mff": vendors.open_mff,
    ".cnt": vendors.open_neuroscan,
    ".eeg": vendors.open_nihon_kohden,
    ".mat": open_matlab,
    ".txt": open_text,
    ".csv": open_text,
}
# What anonymisers and exporters write in place of a date.
_PLACEHOLDER_DATES = (date(1970, 1, 1), date(1985, 1, 1), date(2000, 1, 1))


def read_eeg(
    path_or_raw: object, settings: EegSettings, data_settings: DataSettings, diagnostics: Diagnostics
) -> Recording:
    """Read the first `settings.max_seconds` of a file or an `mne.io.Raw`, in the study's channel order.

    The segments exclude non-rest, missing and clipped samples. An absent or bad electrode that may be
    interpolated is all zeros. Add warnings and notes to `diagnostics`. Raise FedmddError if the recording is
    unusable.
    """
    source = open_source(path_or_raw, data_settings, diagnostics)
    # With an average reference, the recording's own reference electrode may also be absent.
    max_absent_count = settings.max_interpolated_count + (1 if settings.uses_average_reference else 0)
    selection = select_channels(
        source.channel_names,
        settings.channels,
        data_settings.channels,
        max_absent_count=max_absent_count,
        stated_reference=source.reference,
    )
    traces = source.read(selection.picks, settings.max_seconds)
    traces = replace(
        traces, annotations=apply_marker_settings(traces.annotations, data_settings.markers, diagnostics)
    )
    picked_names = np.take(source.channel_names, selection.picks)
    _check_timing(traces, settings, diagnostics)
    rest_mask = compute_rest_mask(
        traces.annotations, traces.samples.shape[1], traces.rate, settings, diagnostics
    )
    if rest_mask.sum() < settings.window_seconds * traces.rate and not rest_mask.all():
        raise FedmddError(
            "has less than one window of rest, by its annotations. "
            f'The study has eeg.eyes = "{settings.eyes}".'
        )
    valid_mask = _check_signal_quality(
        traces,
        rest_mask,
        picked_names,
        np.isin(picked_names, list(source.bad_channels)),
        bool(max_absent_count),
        diagnostics,
    )
    breaks = {
        *traces.gap_indices,
        *(round(onset * traces.rate) for onset in find_gap_onsets(traces.annotations)),
    }
    breaks = {sample_index for sample_index in breaks if 0 < sample_index < len(valid_mask)}
    if breaks:
        diagnostics.warnings.append(f"has {len(breaks)} gap(s) in time. No window spans a gap.")
    if any(len(source_indices) > 1 for source_indices in selection.pick_indices_by_electrode):
        diagnostics.notes.append("Fpz was not recorded, so the mean of Fp1 and Fp2 replaces it.")
    samples = traces.samples
    if selection.pick_indices_by_electrode != [[index] for index in range(len(samples))]:
        samples = np.stack(
            [
                samples[source_indices].sum(axis=0) / max(len(source_indices), 1)
                for source_indices in selection.pick_indices_by_electrode
            ]
        )
    # An electrode that is absent here is the reference, whose zeros would have no spectrum.
    if not max_absent_count and [] in selection.pick_indices_by_electrode:
        index = selection.pick_indices_by_electrode.index([])
        samples[index] = -traces.samples.mean(axis=0)
        diagnostics.notes.append(
            f"{settings.channels[index]} is the reference, so it is re-referenced to the mean of the others."
        )
    find_ranges = partial(
        find_segments, breaks=sorted(breaks), min_length=settings.window_seconds * traces.rate
    )
    ranges = find_ranges(valid_mask & rest_mask)
    segments = [samples[:, indices] for indices in ranges]
    if not segments:
        raise FedmddError(
            f"has no continuous segment as long as one window of {settings.window_seconds:g} s."
        )
    _check_amplitude(traces, estimate_amplitude(segments[0], traces.rate), settings, diagnostics)
    unused_names = sorted(
        name
        for name in source.channel_names
        if name not in picked_names and not name.endswith("DF Annotations")
    )
    absent_names = [
        name
        for name, source_indices in zip(settings.channels, selection.pick_indices_by_electrode, strict=True)
        if not source_indices
    ]
    channel_set = f"{len(picked_names)} used"
    if absent_names:
        channel_set += f", without {format_name_list(absent_names)}"
    if unused_names:
        channel_set += f", beside {format_name_list(unused_names)}"
    setup = {
        "sampling rate": f"{traces.rate:g} Hz",
        "channel set": channel_set,
        "reference": selection.reference,
        "reference scheme": REFERENCE_SCHEMES[selection.has_mixed_references],
    }
    if selection.has_mixed_references:
        diagnostics.warnings.append(
            f"has channels with different references ({selection.reference}), which an average reference "
            "cannot cancel. "
            "It counts as other equipment than a common reference."
        )
    return Recording(
        segments,
        traces.rate,
        traces.duration_seconds,
        setup,
        settings.channels,
        segments_before_exclusion=None
        if rest_mask.all()
        else [samples[:, indices] for indices in find_ranges(valid_mask)],
        segment_start_seconds=[indices.start / traces.rate for indices in ranges],
        excluded_seconds=np.count_nonzero(~rest_mask) / traces.rate,
        start_date=None if source.start_date in _PLACEHOLDER_DATES else source.start_date,
    )


def _check_signal_quality(
    traces: Traces,
    rest_mask: Array,
    names: Array,
    marked_bad: Array,
    can_interpolate: bool,
    diagnostics: Diagnostics,
) -> Array:
    """Handle the bad channels of `traces`, and return a bool mask (n_samples,) of valid samples.

    Only the samples in `rest_mask` are examined, and the result is False where they are missing or clipped. A
    channel of `names` is bad if the file marks it so (the mask `marked_bad`), or it is flat or has only mains
    hum. If `can_interpolate`, set those and the often invalid channels to zero in place. Otherwise, or if
    every channel has only hum, raise FedmddError for a bad channel. Add warnings to `diagnostics`.
    """
    rest_samples = traces.samples if rest_mask.all() else traces.samples[:, rest_mask]
    check_zero_padding(rest_samples, traces.rate)
    is_hum_only = find_hum_only_channels(rest_samples, traces.rate, names.tolist(), diagnostics)
    is_bad = marked_bad | is_hum_only
    hum_message = f"contains only mains hum at {format_name_list(names[is_hum_only].tolist())}."
    if can_interpolate and not is_hum_only.all():
        is_bad |= find_flat_or_invalid_channels(rest_samples)
        traces.samples[is_bad] = 0
        if is_hum_only.any():
            diagnostics.warnings.append(hum_message)
    elif is_hum_only.any():
        raise FedmddError(f"{hum_message} Its electrode may have been off.")
    elif is_bad.any():
        raise FedmddError(f"marks the channel {', '.join(names[is_bad])} as bad.")
    valid_mask = np.ones(len(rest_mask), bool)
    valid_mask[rest_mask] = find_valid_samples(
        rest_samples[~is_bad] if is_bad.any() else rest_samples, names[~is_bad].tolist(), diagnostics
    )
    if traces.calibrated and (is_artefact := find_overwhelming_artefacts(traces.samples, traces.rate)).any():
        diagnostics.warnings.append(
            f"has artefacts far larger than EEG in {is_artefact.mean():.0%} of its samples, which are "
            "excluded."
        )
        valid_mask &= ~is_artefact
    return valid_mask


def detect_candidate_channels(path: Path, data_settings: DataSettings) -> list[bool]:
    """Return whether the EEG file at `path` has each standard electrode in `CANDIDATE_CHANNELS`.

    The file's reference electrode counts as present if there are enough electrodes for an average reference.
    Fpz counts only if it was recorded itself.
    """
    source = open_source(path, data_settings, Diagnostics())
    selection = select_channels(
        source.channel_names,
        CANDIDATE_CHANNELS,
        data_settings.channels,
        max_absent_count=len(CANDIDATE_CHANNELS),
        stated_reference=source.reference,
    )
    recorded_names = {
        name
        for name, source_indices in zip(CANDIDATE_CHANNELS, selection.pick_indices_by_electrode, strict=True)
        if len(source_indices) == 1
    }
    reference_names = {
        name
        for name in TEN_TWENTY_CHANNELS
        if normalize_electrode_name(name) == normalize_electrode_name(selection.reference)
    }
    # Below this count there is no average reference, so the reference electrode would add no information.
    if (
        len((recorded_names | reference_names).intersection(TEN_TWENTY_CHANNELS))
        >= MIN_AVERAGE_REFERENCE_CHANNELS
    ):
        recorded_names |= reference_names
    return [name in recorded_names for name in CANDIDATE_CHANNELS]


def read_eeg_prefix(path: Path, data_settings: DataSettings) -> Recording:
    """Read the first 10 s of every standard electrode in the file at `path`, independently of any study."""
    source = open_source(path, data_settings, Diagnostics())
    picks = select_channels(
        source.channel_names,
        CANDIDATE_CHANNELS,
        data_settings.channels,
        max_absent_count=len(CANDIDATE_CHANNELS),
    ).picks
    traces = source.read(picks, 10)
    return Recording([traces.samples], traces.rate, traces.duration_seconds, {})


def open_source(path_or_raw: object, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open a file, with its BIDS sidecars, or an `mne.io.Raw`. Raise FedmddError for too many channels."""
    source = (
        apply_bids_sidecars(
            _OPENERS_BY_SUFFIX[get_format_suffix(path_or_raw)](path_or_raw, data_settings, diagnostics),
            path_or_raw,
            diagnostics,
        )
        if isinstance(path_or_raw, Path)
        else open_mne_raw(path_or_raw)
    )
    limits.check_upper_limit(len(source.channel_names), limits.MAX_EEG_CHANNELS, "channels")
    return source


def _check_timing(traces: Traces, settings: EegSettings, diagnostics: Diagnostics) -> None:
    """Raise FedmddError if `traces` are shorter than a window or their sampling rate is too low.

    Report mixed sampling rates, and truncation to `settings.max_seconds`, in `diagnostics`.
    """
    if traces.duration_seconds < settings.window_seconds:
        raise FedmddError(
            f"lasts {traces.duration_seconds:.3g} s, shorter than one "
            f"window of {settings.window_seconds:g} s."
        )
    min_rate = traces.min_rate or traces.rate
    if min_rate < 2 * settings.high_hz:
        raise FedmddError(
            f"has a channel sampled at {min_rate:g} Hz, too slowly for {settings.high_hz:g} Hz."
        )
    if min_rate < traces.rate:
        diagnostics.warnings.append(
            f"has channels at different rates, {min_rate:g} to {traces.rate:g} Hz. All are resampled."
        )
    if traces.duration_seconds > settings.max_seconds:
        diagnostics.notes.append(
            f"Only the first {settings.max_seconds:g} s of EEG are used (eeg.max_seconds)."
        )


def _check_amplitude(
    traces: Traces, amplitude: float, settings: EegSettings, diagnostics: Diagnostics
) -> None:
    """Raise FedmddError if `settings.scale` is "microvolts" and the unit is unknown or implausible.

    With the relative scale, an implausible `amplitude` (in microvolts) is only a warning.
    """
    min_amplitude, max_amplitude = PLAUSIBLE_MICROVOLTS
    remedy = f"Set edf_unit or text_microvolts in {SETTINGS_FILE}, or export it again."
    if traces.calibrated and not min_amplitude <= amplitude <= max_amplitude:
        problem = (
            f"has an amplitude of {amplitude:.3g} microvolts, outside the EEG range of "
            f"{min_amplitude:g} to {max_amplitude:g}: its unit is probably wrong."
        )
        if settings.scale == "microvolts":
            raise FedmddError(f"{problem} {remedy}")
        diagnostics.warnings.append(f"{problem} This study's features do not depend on the unit.")
    if not traces.calibrated and settings.scale == "microvolts":
        raise FedmddError(f"states no unit, and the study needs microvolts. {remedy}")
