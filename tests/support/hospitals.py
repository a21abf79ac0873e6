"""EEG recordings that simulate the equipment of different hospitals."""

import edfio
import mne
import numpy as np
import soxr
from scipy import signal

from fedmdd_common.datasets.cohort.read import read_cohort

# Patient count, control count, reference, and the high-pass cutoff, low-pass cutoff and sample rate in Hz.
SITE_SETUPS = [
    (10, 4, None, None, None, 128),
    (4, 9, "average", 1.0, 25, 256),
    (9, 5, "Cz", 0.5, 40, 200),
    (6, 7, "Fz", 1.6, 35, 100),
]


def write_eeg(path, samples, channel_names, sample_rate):
    """Write `samples` (n_channels, n_samples), in µV, to the EDF file `path`, and return `path`."""
    traces = [
        edfio.EdfSignal(np.array(row), sample_rate, label=name, physical_dimension="uV")
        for row, name in zip(samples, channel_names, strict=True)
    ]
    edfio.Edf(traces).write(path)
    return path


def write_eeg_subject_table(directory, rows):
    """Write `rows` of (subject, label, EEG file, site) to `directory`/subjects.csv. Return `directory`."""
    (directory / "subjects.csv").write_text(
        "\n".join(["subject,label,eeg,site", *(",".join(map(str, row)) for row in rows)])
    )
    return directory


def apply_amplifier_filters(samples, sample_rate, high_pass_hz, low_pass_hz):
    """Return `samples` after Butterworth high-pass and low-pass filters along the last axis.

    `sample_rate` and the cutoffs are in Hz. A cutoff of None or 0 disables that filter.
    """
    if high_pass_hz:
        samples = signal.sosfilt(
            signal.butter(1, high_pass_hz, "high", fs=sample_rate, output="sos"), samples
        )
    return (
        signal.sosfiltfilt(signal.butter(4, low_pass_hz, fs=sample_rate, output="sos"), samples)
        if low_pass_hz
        else samples
    )


def write_heterogeneous_sites(data_directory, directory, seed=0):
    """Write the 54 subjects of husm-eeg-19 to `directory` as four sites with different equipment.

    `data_directory` holds that dataset. The sites differ in reference, filters, sample rate and gain, and the
    one whose reference is Cz does not store that channel. `seed` sets the assignment to sites and the channel
    order. Return `directory`.
    """
    rng, subjects, rows = np.random.default_rng(seed), read_cohort(data_directory).subjects, []
    unassigned_by_label = {
        label: [subject for subject in rng.permutation(subjects) if subject.label == label]
        for label in ("MDD", "HC")
    }
    for site, (patient_count, control_count, reference, high_pass_hz, low_pass_hz, sample_rate) in enumerate(
        SITE_SETUPS
    ):
        for subject in (
            unassigned_by_label[label].pop() for label in ["MDD"] * patient_count + ["HC"] * control_count
        ):
            raw = mne.io.read_raw_edf(subject.recordings["eeg"][0], preload=True, verbose="error")
            raw.rename_channels(lambda name: name.removeprefix("EEG ").removesuffix("-LE"))
            if reference:
                raw.set_eeg_reference(reference if reference == "average" else [reference], verbose="error")
            raw.pick([name for name in rng.permutation(raw.ch_names) if name != "Cz" or reference != "Cz"])
            samples = soxr.resample(
                apply_amplifier_filters(1e6 * raw.get_data(), 128, high_pass_hz, low_pass_hz).T,
                128,
                sample_rate,
            ).T
            path = write_eeg(
                directory / f"{subject.id}.edf",
                (1 + site) * samples[:, : 120 * sample_rate],
                raw.ch_names,
                sample_rate,
            )
            rows.append((subject.id, subject.label, path.name, f"site {site}"))
    return write_eeg_subject_table(directory, rows)
