"""A FLARE client that returns the weights unchanged, and writes each round's arrival time to a JSON file."""

import json
import sys
import time
from pathlib import Path

import nvflare.client as flare

flare.init()
arrival_times = []
while flare.is_running():
    model = flare.receive()
    assert sum(array.size for array in model.params.values()) == int(sys.argv[2])
    arrival_times.append(time.time())
    Path(sys.argv[1], f"{flare.get_site_name()}.json").write_text(json.dumps(arrival_times))
    flare.send(flare.FLModel(params=model.params, meta={"NUM_STEPS_CURRENT_ROUND": 1}))
