"""The reader of EDF, EDF+ and BDF, which are a header and an array of records (Kemp and Olivan, 2003).

MNE rejects files over header fields that no feature needs, and edfio loads a whole BDF file. So NumPy
memory-maps the records, and the tests compare the samples with MNE's.
"""

import math
import re
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path

import numpy as np

from fedmdd_common import limits
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.data_settings import SETTINGS_FILE, DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.settings import ENCODINGS, decode_text
from fedmdd_common.signals.eeg.annotations import Annotation, is_understood
from fedmdd_common.signals.eeg.readers.raw import use_mne
from fedmdd_common.signals.eeg.readers.source import EegSource, Traces, format_length_mismatch
from fedmdd_common.signals.recording import Diagnostics

_MICROVOLTS_PER_UNIT = {"nv": 1e-3, "uv": 1.0, "mv": 1e3, "v": 1e6}
# The micro sign or mu in Latin-1, UTF-8 and Shift JIS, all read as Latin-1.
_MICROVOLTS_PER_UNIT |= {unit.lower(): 1.0 for unit in ("\xb5V", "\xc2\xb5V", "\xce\xbcV", "\x83\xcaV")}
# A time-stamped annotation list: its onset, its duration and its texts.
_ANNOTATION_LIST_PATTERN = re.compile(rb"([+-]\d+\.?\d*)(?:\x15(\d+\.?\d*))?\x14([^\0]*)")


@dataclass(frozen=True)
class _EdfFile:
    """The parsed header and the memory-mapped data records of an EDF or BDF file."""

    names: list[str]
    units: list[str]
    ranges: list[tuple[str, ...]]  # each channel's physical minimum and maximum, then its digital ones
    samples_per_record: list[int]  # for each channel
    record_seconds: float
    records: Array  # uint8 (n_records, n_samples_of_all_channels, bytes_per_sample)
    discontinuous: bool
    start_date: date | None

    def get_channel_bytes(self, channel_index: int, record_count: int | None = None) -> Array:
        """Return a channel's first `record_count` records, as uint8 (n_records, n_samples, sample width)."""
        start = sum(self.samples_per_record[:channel_index])
        return self.records[:record_count, start : start + self.samples_per_record[channel_index]]


def open_edf(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the EDF, EDF+ or BDF file at `path`. `data_settings.edf_unit` overrides the header's units.

    Slower channels are resampled to the fastest picked one. Warn in `diagnostics` of an unknown unit or a
    length mismatch. Raise FedmddError if the header is invalid or exceeds a limit.
    """
    edf_file = _map_edf_file(path, diagnostics)
    duration_seconds = len(edf_file.records) * edf_file.record_seconds

    def read_traces(picks: list[int], max_seconds: float) -> Traces:
        rates = [edf_file.samples_per_record[index] / edf_file.record_seconds for index in picks]
        limits.check_upper_limit(rate := max(rates), limits.MAX_EEG_SAMPLE_RATE, "samples a second")
        record_count = min(len(edf_file.records), math.ceil(max_seconds / edf_file.record_seconds))
        units = [edf_file.units[index] for index in picks]
        microvolt_scales = [
            _MICROVOLTS_PER_UNIT.get((data_settings.edf_unit or unit).lower()) for unit in units
        ]
        if None in microvolt_scales:
            diagnostics.warnings.append(
                f"has a blank or unknown unit ({units[microvolt_scales.index(None)]!r}), so its amplitude "
                f"is unknown. Set edf_unit in {SETTINGS_FILE} if a study needs it."
            )
        samples_per_record = max(edf_file.samples_per_record[index] for index in picks)
        samples = np.empty((len(picks), record_count, samples_per_record))
        for channel_samples, channel_index, scale in zip(samples, picks, microvolt_scales, strict=True):
            _write_channel_microvolts(channel_samples, edf_file, channel_index, scale or 1)
        annotations, gap_records = _read_annotations(
            edf_file, 1 / rate, data_settings.annotation_encoding, diagnostics
        )
        annotations += _read_status_channel(edf_file, record_count)
        return Traces(
            samples.reshape(len(picks), -1)[:, : int(max_seconds * rate)],
            rate,
            duration_seconds,
            calibrated=None not in microvolt_scales,
            gap_indices=[record_index * samples_per_record for record_index in gap_records],
            annotations=annotations,
            min_rate=min(rates),
        )

    return EegSource(edf_file.names, read_traces, start_date=edf_file.start_date)


def _map_edf_file(path: Path, diagnostics: Diagnostics) -> _EdfFile:
    """Parse the header and memory-map the complete records. The file size determines the record count."""
    with path.open("rb") as stream:
        fixed_header = stream.read(256)
        try:
            record_count_field, duration_field, channel_count_field = (
                _decode_field(fixed_header[begin:end]) for begin, end in ((236, 244), (244, 252), (252, 256))
            )
            record_seconds, channel_count = float(duration_field.replace(",", ".")), int(channel_count_field)
            limits.check_upper_limit(channel_count, limits.MAX_EEG_CHANNELS, "channels")
            channel_headers = stream.read(256 * max(channel_count, 0))
            if len(channel_headers) < 256 * channel_count:
                raise FedmddError("is truncated within its header. Copy or export it again.")

            def read_channel_field(offset: int, width: int = 8) -> list[str]:
                return [
                    _decode_field(channel_headers[offset * channel_count + width * index :][:width])
                    for index in range(channel_count)
                ]

            samples_per_record = list(map(int, read_channel_field(216)))
        except ValueError as error:
            raise FedmddError("is not an EDF or BDF file: its header cannot be read.") from error
    if not (record_seconds > 0 and samples_per_record and min(samples_per_record) > 0):
        raise FedmddError("contains no signals, according to its header.")
    sample_width, data_offset = 3 if fixed_header.startswith(b"\xff") else 2, 256 * (channel_count + 1)
    if not (record_count := (path.stat().st_size - data_offset) // (sum(samples_per_record) * sample_width)):
        raise FedmddError("is truncated: it contains no complete data record. Copy or export it again.")
    limits.check_upper_limit(record_count * record_seconds / 3600, limits.MAX_EEG_HOURS, "hours")
    # The stated record count is -1 while a recorder is still writing.
    if record_count_field.isdigit() and int(record_count_field) not in (0, record_count):
        diagnostics.warnings.append(format_length_mismatch(record_count, int(record_count_field)))
    return _EdfFile(
        names=read_channel_field(0, 16),
        units=read_channel_field(96),
        ranges=list(zip(*map(read_channel_field, (104, 112, 120, 128)), strict=True)),
        samples_per_record=samples_per_record,
        record_seconds=record_seconds,
        records=np.asarray(
            np.memmap(path, np.uint8, "r", data_offset, (record_count, sum(samples_per_record), sample_width))
        ),
        discontinuous=fixed_header[195:197] == b"+D",
        start_date=_parse_start_date(_decode_field(fixed_header[168:176])),
    )


def _decode_field(field: bytes) -> str:
    return field.partition(b"\0")[0].strip().decode("latin-1")


def _parse_start_date(text: str) -> date | None:
    """Return the date in the header field `text`, which is dd.mm.yy, or None if it holds none."""
    try:
        return datetime.strptime(text, "%d.%m.%y").date()
    except ValueError:
        return None


def _write_channel_microvolts(
    output: Floats, edf_file: _EdfFile, channel_index: int, microvolts_per_unit: float
) -> None:
    """Write one channel's samples, in microvolts, to `output` (n_records, n_samples_of_fastest_channel).

    A slower channel is resampled.
    """
    try:
        physical_min, physical_max, digital_min, digital_max = (
            float(text.replace(",", ".")) for text in edf_file.ranges[channel_index]
        )
    except ValueError:
        raise FedmddError(f"has a range for {edf_file.names[channel_index]} that is not a number.") from None
    sample_bytes = edf_file.get_channel_bytes(channel_index, len(output))
    if sample_bytes.shape[2] == 2:
        digital = sample_bytes.view("<i2")[..., 0]
    else:
        digital = sample_bytes[..., :2].view("<u2")[..., 0] + (
            sample_bytes[..., 2].view(np.int8).astype(np.int32) << 16
        )
    if digital.shape != output.shape:
        with use_mne() as mne:
            digital = mne.filter.resample(
                digital.ravel().astype(float), output.size, digital.size, npad=0
            ).reshape(output.shape)
    gain = ((physical_max - physical_min) or 1) / ((digital_max - digital_min) or 1)
    np.multiply(digital, gain * microvolts_per_unit, out=output)
    output += (physical_min - digital_min * gain) * microvolts_per_unit


def _read_annotations(
    edf_file: _EdfFile, tolerance_seconds: float, encoding: str | None, diagnostics: Diagnostics
) -> tuple[list[Annotation], list[int]]:
    """Return the file's EDF+ annotations, and the indices of the data records that follow a gap.

    A gap is a jump of over `tolerance_seconds` between records. Annotation times are in seconds from the
    first sample, with gaps removed. Raise FedmddError if a discontinuous file lacks record onsets.
    """
    channel_indices = [index for index, name in enumerate(edf_file.names) if name.endswith("DF Annotations")]
    lists_by_record = [
        _ANNOTATION_LIST_PATTERN.findall(record.tobytes())
        for channel_index in channel_indices
        for record in edf_file.get_channel_bytes(channel_index)
    ]
    # The first annotation list of each record gives that record's onset.
    record_onsets = [
        float(record_lists[0][0]) for record_lists in lists_by_record[: len(edf_file.records)] if record_lists
    ]
    gapless_onsets = np.arange(len(edf_file.records)) * edf_file.record_seconds
    if edf_file.discontinuous and len(record_onsets) < len(gapless_onsets):
        raise FedmddError("is marked discontinuous (EDF+D) but lacks the record onsets that locate its gaps.")
    clock_onsets = (
        np.array(record_onsets)
        if edf_file.discontinuous
        else gapless_onsets + (record_onsets[0] if record_onsets else 0)
    )

    def to_gapless_time(clock_time: float) -> float:
        """Convert the file's `clock_time` to seconds from the first sample, with gaps removed."""
        record = max(int(np.searchsorted(clock_onsets, clock_time, "right")) - 1, 0)
        return float(gapless_onsets[record] + min(clock_time - clock_onsets[record], edf_file.record_seconds))

    annotations, has_unknown_encoding = [], False
    for onset, duration, texts in (
        annotation_list
        for record_lists in lists_by_record
        for annotation_list in record_lists
        if annotation_list[2].strip(b"\x14")
    ):
        start, stop = to_gapless_time(float(onset)), to_gapless_time(float(onset) + float(duration or 0))
        decoded, used_encoding = decode_text(texts, (encoding,) if encoding else ENCODINGS)
        annotations += [Annotation(start, stop - start, text) for text in decoded.split("\x14") if text]
        has_unknown_encoding |= not (encoding or used_encoding.startswith("utf") or is_understood(decoded))
    if has_unknown_encoding:
        diagnostics.warnings.append(
            "has annotations whose encoding is not UTF-8, so eye states and artefacts may be missed. "
            f'Set annotation_encoding in {SETTINGS_FILE}, such as "shift_jis" or "cp1251".'
        )
    is_gap = np.abs(np.diff(clock_onsets) - edf_file.record_seconds) > tolerance_seconds
    return annotations, [int(record) + 1 for record in np.flatnonzero(is_gap)]


def _read_status_channel(edf_file: _EdfFile, record_count: int) -> list[Annotation]:
    """Return the triggers and pauses in the first `record_count` records of a BioSemi Status channel.

    Its low 16 bits are the trigger, and bit 16 rises when the recording resumes.
    """
    if "Status" not in edf_file.names or edf_file.records.shape[2] != 3:
        return []
    index = edf_file.names.index("Status")
    status = edf_file.get_channel_bytes(index, record_count).reshape(-1, 3).astype(int)
    codes, is_new_epoch = status[:, 0] + (status[:, 1] << 8), status[:, 2] & 1
    seconds = edf_file.record_seconds / edf_file.samples_per_record[index]
    return [
        *(
            Annotation((sample + 1) * seconds, 0, "boundary")
            for sample in np.flatnonzero(np.diff(is_new_epoch) > 0)
        ),
        *(
            Annotation((sample + 1) * seconds, 0, str(codes[sample + 1]))
            for sample in np.flatnonzero(
                (np.diff(codes) != 0) & (codes[1:] != np.median(codes)) & (codes[1:] > 0)
            )
        ),
    ]
