"""One side of a timed comparison, in its own process: `python worker.py MODULE WORKLOAD INPUT_DIRECTORY`.

`MODULE.set_up_WORKLOAD(input_directory)` returns a callable that runs the workload once. For each line on
standard input, this script calls it and prints a JSON list of its seconds and its return value.
"""

import importlib
import json
import sys
import time
from pathlib import Path

module_name, workload, input_directory = sys.argv[1:]
result_stream, sys.stdout = sys.stdout, sys.stderr
# Configure the process as the `fedmdd` command does. The baselines keep their libraries' defaults.
if module_name == "fedmdd_workloads":
    importlib.import_module("fedmdd_common.runtime.process").configure_process()
run_workload = getattr(importlib.import_module(module_name), f"set_up_{workload}")(Path(input_directory))
for _ in sys.stdin:
    start = time.perf_counter()
    result = run_workload()
    print(json.dumps([time.perf_counter() - start, result]), file=result_stream, flush=True)
