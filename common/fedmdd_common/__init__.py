"""The code that the server and the sites share: the study, signals, stages, models and the protocol."""

import os

__version__ = "0.4.2"

# Every fedmdd package imports this one first, so Flower's outbound requests are disabled before Flower loads.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"
