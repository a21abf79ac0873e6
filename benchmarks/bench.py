"""Time fedmdd against the best baseline per workload: `make bench`, or `make bench ONLY="eeg kwho"`."""

import json
import os
import sys
import tempfile
from pathlib import Path

import computations
import rounds
from benchmark_support import REPOSITORY_ROOT

GROUPS = {
    "end-to-end": rounds.benchmark_end_to_end,
    "secure-round": rounds.benchmark_secure_round,
    "slow-link": rounds.benchmark_slow_link,
    "cross-validation": rounds.benchmark_cross_validation,
    "private-round": rounds.benchmark_private_round,
    "cold-cohort": computations.benchmark_cold_cohort,
    "biomarkers": computations.benchmark_biomarkers,
    "bilstm": computations.benchmark_bilstm,
    "eeg": computations.benchmark_eeg,
    "speech": computations.benchmark_speech,
    "kwho": computations.benchmark_kwho,
    "other-runtimes": rounds.benchmark_other_runtimes,
}

if unknown_groups := set(sys.argv[1:]) - GROUPS.keys():
    sys.exit(f"Unknown benchmark groups: {', '.join(unknown_groups)}. Choose from {', '.join(GROUPS)}.")
ratios = {}
for group in sys.argv[1:] or GROUPS:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FEDMDD_CACHE"] = f"{directory}/cache"
        for key, comparison in GROUPS[group](Path(directory)).items():
            ratios[key] = round(comparison.ratio, 2)
            times = (
                f"{1e3 * comparison.fedmdd_seconds:10.2f} ms against "
                f"{1e3 * comparison.baseline_seconds:10.2f} ms"
            )
            print(f"{key:20} {times} {comparison.ratio:7.1f}x  {comparison.note}", flush=True)
(REPOSITORY_ROOT / "build").mkdir(exist_ok=True)
(REPOSITORY_ROOT / "build/bench.json").write_text(json.dumps(ratios, indent=2) + "\n")
