"""A real node that adds a small constant vector instead of training: `python stub_training_node.py HOME`."""

import functools
import sys
from pathlib import Path

from fedmdd_common.runtime.process import configure_process

configure_process()

import numpy as np  # noqa: E402

from fedmdd_client.app import app  # noqa: E402
from fedmdd_client.home import NodeHome  # noqa: E402
from fedmdd_client.node.process import Node  # noqa: E402
from fedmdd_common.models.trainer import LocalTrainer  # noqa: E402


@functools.cache
def get_weight_delta(weight_count):
    """Return this process's constant random weight update, of shape (weight_count,)."""
    return np.random.default_rng().normal(0, 1e-3, weight_count).astype(np.float32)


LocalTrainer.train = lambda self, weights, *_, **__: (weights + get_weight_delta(len(weights)), 0.0)
Node(NodeHome(Path(sys.argv[1])), app).run()
