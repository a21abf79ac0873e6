"""Synthetic cohorts of MODMA's size and larger, for measuring time and memory."""

import itertools

from fedmdd_common.datasets.cohort.read import read_cohort

MODMA_SIZE = {"subjects": 62, "eeg_seconds": 1200, "audio_files": 29, "audio_seconds": 6}


def replicate_cohort(data_directory, output_directory, copy_count):
    """Write `copy_count` copies of each subject in `data_directory` to `output_directory`, and return that.

    This is much faster than synthesis. Each copy starts at a different sample, so it is not detected as a
    duplicate recording.
    """
    output_directory.mkdir()
    rows = ["subject,label,eeg,audio"]
    for copy_index, subject in itertools.product(range(copy_count), read_cohort(data_directory).subjects):
        subject_id = f"{copy_index}-{subject.id}"
        for signal, paths in subject.recordings.items():
            for path in paths:
                content, file_name = path.read_bytes(), f"{subject_id}-{path.name}"
                if signal == "eeg":
                    content = content.split(b"\n", copy_index)[-1]
                else:  # a 44-byte WAV header, then 3 bytes per sample
                    content = content[:44] + content[44 + 3 * copy_index :] + bytes(3 * copy_index)
                (output_directory / file_name).write_bytes(content)
                rows.append(
                    f"{subject_id},{subject.label},{file_name if signal == 'eeg' else ',' + file_name}"
                )
    (output_directory / "subjects.csv").write_text("\n".join(rows))
    return output_directory
