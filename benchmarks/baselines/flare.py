"""Run rounds without training in NVIDIA FLARE's simulator, and print when each round reached site 1.

Usage: `python -m baselines.flare DIRECTORY WEIGHT_COUNT ROUND_COUNT`.
"""

import sys
from pathlib import Path

import numpy as np
from nvflare.app_common.np.recipes.fedavg import NumpyFedAvgRecipe
from nvflare.recipe import SimEnv

directory, weight_count, round_count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])

if __name__ == "__main__":
    np.save(directory / "initial_weights.npy", np.random.default_rng(0).random(weight_count, np.float32))
    recipe = NumpyFedAvgRecipe(
        initial_ckpt=str(directory / "initial_weights.npy"),
        min_clients=4,
        num_rounds=round_count + 1,
        train_script=str(Path(__file__).with_name("flare_site.py")),
        train_args=f"{directory} {weight_count}",
    )
    recipe.execute(SimEnv(num_clients=4, workspace_root=str(directory / "workspace")))
    print((directory / "site-1.json").read_text())
