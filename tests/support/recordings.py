"""Writers of small synthetic recordings in every format, independent of fedmdd's readers.

The EEG writers take `values` as (n_channels, n_samples) and return the path. Unless stated otherwise, the
channels are `FRONTAL_CHANNELS`, in microvolts at 250 Hz.
"""

import struct
from datetime import UTC, datetime

import edfio
import numpy as np
import soundfile
from scipy.io import savemat

from fedmdd.api.data_check.result import check_data
from fedmdd_common.config.study import Study

FRONTAL_CHANNELS = ("Fp1", "Fpz", "Fp2")


def generate_eeg(seed=0, *, seconds=12, rate=250, channels=3):
    """Return white noise plus a 10 Hz sinusoid in microvolts, with shape (channels, seconds * rate)."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    return 10 * rng.standard_normal((channels, len(time))) + 15 * np.sin(2 * np.pi * 10 * time)


def generate_voice(seed=0, *, seconds=2, rate=16_000):
    """Return a gated harmonic tone, quantised to 16 bits so that lossless formats store it exactly."""
    rng = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    harmonics = sum(
        np.sin(2 * np.pi * harmonic * (110 + seed) * time) / harmonic for harmonic in range(1, 12)
    )
    samples = 0.1 * harmonics * (np.sin(2 * np.pi * 2 * time) > -0.5) + 0.001 * rng.standard_normal(len(time))
    return np.rint(samples * 2**15) / 2**15


def write_wav(path, seed=0, *, rate=16_000, seconds=2):
    """Write the synthetic voice for `seed` to the WAV file `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_voice(seed, seconds=seconds, rate=rate), rate)
    return path


def write_edf(path, values, *, names=FRONTAL_CHANNELS, rate=250, unit="uV", annotations=None):
    """Write an EDF file, or a BDF file if `path` ends in .bdf. `rate` is one value or one per channel."""
    is_bdf = path.suffix.lower() == ".bdf"
    signal_class, file_class = (edfio.BdfSignal, edfio.Bdf) if is_bdf else (edfio.EdfSignal, edfio.Edf)
    rates = np.broadcast_to(rate, len(names)).tolist()
    signals = [
        signal_class(row, channel_rate, label=name, physical_dimension=unit)
        for row, channel_rate, name in zip(values, rates, names, strict=True)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    file_class(signals, annotations=annotations).write(path)
    return path


def write_brainvision(path, values, *, markers=""):
    """Write a BrainVision header, data file and marker file. `markers` holds extra marker lines."""
    common_section = f"[Common Infos]\nCodepage=UTF-8\nDataFile={path.stem}.eeg\n"
    channel_lines = "".join(f"Ch{number}={name},,1,µV\n" for number, name in enumerate(FRONTAL_CHANNELS, 1))
    path.write_text(
        f"Brain Vision Data Exchange Header File Version 1.0\n{common_section}MarkerFile={path.stem}.vmrk\n"
        "DataFormat=BINARY\nDataOrientation=MULTIPLEXED\nNumberOfChannels=3\nSamplingInterval=4000\n"
        f"[Binary Infos]\nBinaryFormat=IEEE_FLOAT_32\n[Channel Infos]\n{channel_lines}",
        encoding="utf-8",
    )
    path.with_suffix(".vmrk").write_text(
        f"Brain Vision Data Exchange Marker File, Version 1.0\n{common_section}"
        f"[Marker Infos]\nMk1=New Segment,,1,1,0\n{markers}"
    )
    values.T.astype("<f4").tofile(path.with_suffix(".eeg"))
    return path


def write_eeglab(path, values, *, embedded=False, **fields):
    """Write an EEGLAB .set file, and an .fdt file unless `embedded`. `fields` override the EEG struct's."""
    if not embedded:
        values.T.astype("<f4").tofile(path.with_suffix(".fdt"))
    eeg = {"nbchan": 3, "pnts": values.shape[1], "trials": 1, "srate": 250.0, "xmin": 0.0, "event": []}
    eeg["chanlocs"] = np.array([(name,) for name in FRONTAL_CHANNELS], dtype=[("labels", object)])
    eeg["data"] = values if embedded else path.with_suffix(".fdt").name
    savemat(path, {"EEG": eeg | fields}, appendmat=False)
    return path


def create_mne_raw(values, annotations=()):
    """Return `values` as an `mne.io.RawArray`. `annotations` are (onset, duration, text) tuples."""
    import mne

    raw = mne.io.RawArray(values * 1e-6, mne.create_info(list(FRONTAL_CHANNELS), 250, "eeg"), verbose="error")
    return raw.set_annotations(mne.Annotations(*zip(*annotations, strict=True))) if annotations else raw


def write_fif(path, values, *, annotations=()):
    """Write a FIF file. `annotations` are (onset, duration, text) tuples."""
    create_mne_raw(values, annotations).save(path, verbose="error")
    return path


def write_mff(path, values):
    """Write an EGI .mff directory of a 128-channel net, and return `path`.

    The EEG `values` (3, n_samples), in µV, are at Fp1, Fpz and Fp2. The other channels are synthetic.
    """
    from mffpy.bin_writer import BinWriter
    from mffpy.writer import Writer

    samples, writer = BinWriter(sampling_rate=250, data_type="EEG"), Writer(str(path))
    samples.add_block(embed_in_egi_net(values).astype(np.float32))
    writer.addxml("fileInfo", recordTime=datetime(2020, 1, 1, tzinfo=UTC))
    writer.add_coordinates_and_sensor_layout("HydroCel GSN 128 1.0")
    writer.addbin(samples)
    writer.write()
    return path


def write_neuroscan(path, values):
    """Write a Neuroscan .cnt file with 16-bit samples."""
    header, samples = bytearray(900 + 75 * 3), np.rint(values.T * 100).astype("<i2").tobytes()
    for offset, format_code, value in [
        (370, "H", 3),
        (376, "H", 250),
        (864, "i", values.shape[1]),
        (886, "i", len(header) + len(samples)),
    ]:
        struct.pack_into(f"<{format_code}", header, offset, value)
    for number, name in enumerate(FRONTAL_CHANNELS):
        fields = name.encode(), 10.0 * number, 5.0 + number**2, 2.048, 1.0
        struct.pack_into("<4s15xff32xf8xf", header, 900 + 75 * number, *fields)
    path.write_bytes(b"Version 3.0" + header[11:] + samples + struct.pack("<Bii", 2, 0, 0))
    return path


def write_nihon_kohden(path, values):
    """Write a Nihon Kohden .EEG file and its .21E channel-name sidecar."""
    version, header = b"EEG-1100C V01.00", bytearray(0x1800 + 0x27 + 30)
    for offset, format_code, value in [
        (0, "16s", version), (0x81, "16s", version), (0x91, "B", 1), (0x92, "I", 0x400), (0x411, "B", 1),
        (0x412, "I", 0x1800), (0x17FE, "B", 1), (0x181A, "H", 250), (0x181C, "I", values.shape[1] // 25),
        (0x1826, "B", 3), (0x1831, "B", 1), (0x183B, "B", 2),
    ]:  # fmt: skip
        struct.pack_into(f"<{format_code}", header, offset, value)
    counts = np.rint(np.vstack([values, np.zeros(values.shape[1])]).T * 10.24) + 2**15
    path.write_bytes(header + counts.astype("<u2").tobytes())
    path.with_suffix(".21E").write_text(
        "[ELECTRODE]\n" + "".join(f"{index:04}={name}\n" for index, name in enumerate(FRONTAL_CHANNELS))
    )
    return path


def write_csv(path, values, *, delimiter=",", time="Time (s)", step=0.004):
    """Write the EEG `values` (3, n_samples), given in µV, to a CSV file in nV, and return `path`.

    The first column is named `time` and increases by `step` per sample. A semicolon `delimiter` implies
    decimal commas.
    """
    table = np.vstack([np.arange(values.shape[1]) * step, values * 1000]).T
    np.savetxt(path, table, "%.3f", delimiter, header=delimiter.join([time, *FRONTAL_CHANNELS]), comments="")
    if delimiter == ";":
        path.write_text(path.read_text().replace(".", ","))
    return path


def embed_in_egi_net(values):
    """Return the (129, n_samples) data of an EGI net, with `values` at Fp1, Fpz and Fp2.

    The other channels are synthetic EEG, and the last is the all-zero reference.
    """
    net_samples = np.vstack(
        [
            generate_eeg(round(abs(values[0, 0]) * 1e4) + 99, seconds=values.shape[1] / 250, channels=128),
            np.zeros(values.shape[1]),
        ]
    )
    net_samples[[21, 14, 8]] = values
    return net_samples


def write_egi(path, values, *, counts=False):
    """Write an EGI simple binary file: 16-bit ADC counts if `counts`, else float32 microvolts."""
    version, bits, microvolt_range, sample_dtype = (2, 16, 256, ">i2") if counts else (4, 0, 0, ">f4")
    header = struct.pack(
        ">i6hi5hih", version, 2020, 1, 1, 0, 0, 0, 0, 250, 129, 1, bits, microvolt_range, values.shape[1], 0
    )
    net_samples = np.rint(embed_in_egi_net(values) * 256) if counts else embed_in_egi_net(values)
    path.write_bytes(header + net_samples.T.astype(sample_dtype).tobytes())
    return path


def write_matlab(path, values):
    """Write an EGI MATLAB export like MODMA's, with a DC offset and an impedance matrix."""
    variables = {"a02010002_rest": embed_in_egi_net(values) + 5000, "samplingRate": 250.0}
    savemat(path, variables | {"Impedances_0": np.ones((129, 1))}, appendmat=False)
    return path


def write_text(path, values, *, delimiter="\t"):
    """Write the EEG `values` (n_channels, n_samples), given in µV, as text, and return `path`.

    Like MODMA's files, it has no header, one column per channel, and nanovolts as unsigned 32-bit integers.
    """
    np.savetxt(path, np.rint(values.T * 1000).astype(np.int64) % 2**32, "%d", delimiter)
    return path


def overwrite_bytes(path, offset, content):
    """Overwrite the bytes of the file `path` at `offset` with `content`."""
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def check_subject_rows(directory, rows, *, column="eeg", **study):
    """Write (subject, label, path) `rows` to subjects.csv in `directory`, and return its data check.

    `column` is the header of the paths. `study` overrides the settings, which default to the frontal
    channels.
    """
    lines = [f"subject,label,{column}", *(",".join(map(str, row)) for row in rows)]
    (directory / "subjects.csv").write_text("\n".join(lines), encoding="utf-8")
    return check_data(
        directory, Study().copy_with_changes(eeg={"channels": FRONTAL_CHANNELS}).copy_with_changes(**study)
    )


def check_single_recording(path, *, column=None, **study):
    """Run the data check on the recording at `path`, as one subject alongside a valid subject.

    Return its `PreparedSubject` (None if rejected), and its problems as "severity: message" joined by " | ".
    """
    column = column or (
        "audio" if path.suffix.lower() in (".wav", ".flac", ".mp3", ".ogg", ".m4a") else "eeg"
    )
    directory = path.parent
    valid_path = (
        write_wav(directory / "good.wav", 77)
        if column == "audio"
        else write_edf(directory / "good.edf", generate_eeg(77))
    )
    check = check_subject_rows(
        directory, [("it", "MDD", path.name), ("good", "HC", valid_path.name)], column=column, **study
    )
    subjects_by_id = {prepared.subject.id: prepared for prepared in check.people}
    assert "good" in subjects_by_id, check.problems
    problems = [problem for problem in check.problems if problem.subject == "it"]
    return subjects_by_id.get("it"), " | ".join(
        f"{problem.severity}: {problem.message}" for problem in problems
    )
