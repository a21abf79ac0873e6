"""The reader of EGI's MATLAB export, which is MODMA's 128-channel format."""

from pathlib import Path

import numpy as np

from fedmdd_common import limits
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.readers.source import EegSource, Traces
from fedmdd_common.signals.recording import Diagnostics


def open_matlab(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the EGI MATLAB export at `path`, whose channels are named E1 to E128.

    Raise FedmddError unless it has a valid samplingRate and exactly one matrix of 128 or 129 channels.
    """
    from pymatreader import read_mat

    limits.check_file_size(path, limits.MAX_IN_MEMORY_FILE_BYTES)
    variables = read_mat(path)
    matrices = [value for value in variables.values() if isinstance(value, np.ndarray) and value.ndim == 2]
    eeg_matrices = [matrix for matrix in matrices if len(matrix) in (128, 129) and matrix.shape[1] > 129]
    if len(eeg_matrices) != 1 or "samplingRate" not in variables:
        raise FedmddError(
            "is not a 128-channel MATLAB export, which has samplingRate and one matrix of 129 rows. "
            "Export it as EDF."
        )
    eeg_matrix, rate = np.asarray(eeg_matrices[0]), float(variables["samplingRate"])
    if not 0 < rate <= limits.MAX_EEG_SAMPLE_RATE:
        raise FedmddError(
            f"has samplingRate {rate:g}; expected above 0 and at most {limits.MAX_EEG_SAMPLE_RATE} Hz."
        )

    def read_traces(picks: list[int], max_seconds: float) -> Traces:
        samples = eeg_matrix[picks, : int(max_seconds * rate)].astype(np.float64)
        return Traces(samples, rate, eeg_matrix.shape[1] / rate)

    return EegSource([f"E{number}" for number in range(1, 129)], read_traces)
