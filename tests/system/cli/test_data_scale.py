"""Time and memory of `data check` with a cold cache.

At full size the inputs are a cohort of MODMA's size, one ten times as large, and day-long recordings.
"""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from fedmdd.synthetic import synthesize
from support.commands import FEDMDD_COMMAND, FULL_SIZE
from support.large_cohorts import MODMA_SIZE, replicate_cohort
from support.recordings import generate_eeg, generate_voice, overwrite_bytes, write_edf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory as Linux reports it")
# A child process inherits its parent's peak memory, so a small wrapper process starts the command.
RESOURCE_USAGE_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, file=sys.stderr)"
)


def measure_cold_data_check(data_directory):
    """Run `data check` with an empty cache, and return the usable subjects, CPU seconds and peak megabytes.

    Delete `data_directory` afterwards, since it may be large.
    """
    command = [
        sys.executable,
        "-c",
        RESOURCE_USAGE_SCRIPT,
        *FEDMDD_COMMAND,
        "data",
        "check",
        data_directory,
        "--json",
    ]
    environment = os.environ | {"FEDMDD_CACHE": f"{data_directory}-cache"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    shutil.rmtree(data_directory)
    cpu_seconds, peak_megabytes = map(float, result.stderr.split()[-2:])
    print(f"{data_directory.name}: {cpu_seconds:.1f} CPU seconds, {peak_megabytes:.0f} MB")
    return json.loads(result.stdout)["subjects"], cpu_seconds, peak_megabytes


def test_data_check_takes_linear_time_and_bounded_memory(tmp_path):
    cohort_size = MODMA_SIZE if FULL_SIZE else {"subjects": 4, "audio_files": 1}
    synthesize(tmp_path / "once", **cohort_size)
    tenfold_directory = replicate_cohort(tmp_path / "once", tmp_path / "tenfold", 10)
    subjects, cpu_seconds, peak_megabytes = zip(
        measure_cold_data_check(tmp_path / "once"), measure_cold_data_check(tenfold_directory), strict=True
    )
    assert list(map(len, subjects)) == [cohort_size["subjects"], 10 * cohort_size["subjects"]]
    assert max(peak_megabytes) < 2000
    assert cpu_seconds[1] < 13 * cpu_seconds[0]


def test_data_check_reads_long_recordings_in_bounded_memory(tmp_path):
    eeg_minutes, audio_minutes, rate = (24 * 60, 120, 48_000) if FULL_SIZE else (60, 1, 8000)
    channel_names = ["Fp1", "Fp2", *(f"X{number}" for number in range(30 if FULL_SIZE else 0))]
    eeg_path = write_edf(
        tmp_path / "long/a.edf",
        generate_eeg(seconds=60, channels=len(channel_names)),
        names=channel_names,
        annotations=[],
    )
    eeg_minute = eeg_path.read_bytes()[256 * (len(channel_names) + 2) :]
    with eeg_path.open("ab") as file:
        file.writelines([eeg_minute] * (eeg_minutes - 1))
    overwrite_bytes(eeg_path, 236, b"%-8d" % (60 * eeg_minutes))
    with soundfile.SoundFile(tmp_path / "long/a.wav", "w", rate, 2) as file:
        audio_minute = np.tile(generate_voice(seconds=60, rate=rate)[:, None], 2)
        for _ in range(audio_minutes):
            file.write(audio_minute)
    (tmp_path / "long/subjects.csv").write_text("subject,label,eeg,audio\na,HC,a.edf,a.wav")
    (subject,), _, peak_megabytes = measure_cold_data_check(tmp_path / "long")
    assert (subject["eeg_seconds"], subject["audio_seconds"]) == (60 * eeg_minutes, 60 * audio_minutes)
    assert subject["usable_eeg_seconds"] == 1200
    assert peak_megabytes < 2000
