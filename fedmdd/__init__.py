"""Train and evaluate a depression classifier on EEG and speech across hospitals. Not a medical device.

Each name is imported when it is first used, so `import fedmdd` loads no heavy library.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from fedmdd_common import __version__  # also disables Flower's telemetry before Flower loads
from fedmdd_common.errors import FedmddError

if TYPE_CHECKING:
    from fedmdd.api.adaptation import adapt
    from fedmdd.api.analysis import Biomarkers, analyze, biomarkers
    from fedmdd.api.data_check.check import check
    from fedmdd.api.data_check.result import DataCheck
    from fedmdd.api.model import Model, Prediction, load_model
    from fedmdd.api.remote import connect
    from fedmdd.api.runs import train
    from fedmdd.api.thresholds import threshold
    from fedmdd.api.withdrawal import forget
    from fedmdd.evaluation.evaluate import evaluate
    from fedmdd.evaluation.reproduce import reproduce
    from fedmdd.evaluation.score import score
    from fedmdd.simulation.simulate import demo, simulate
    from fedmdd.simulation.split import split
    from fedmdd.synthetic import synthesize
    from fedmdd_common.analysis.results import Analysis
    from fedmdd_common.config.load import load_study
    from fedmdd_common.config.study import Study
    from fedmdd_common.evaluation.results import Evaluation
    from fedmdd_common.evaluation.summary import Summary
    from fedmdd_common.models.card import Card
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'fedmdd' has no attribute {name!r}")
        return pkgutil.resolve_name(f"{_MODULES[name]}:{name}")

    def __dir__() -> list[str]:
        return __all__


_MODULES = {
    "Analysis": "fedmdd_common.analysis.results",
    "Biomarkers": "fedmdd.api.analysis",
    "Card": "fedmdd_common.models.card",
    "DataCheck": "fedmdd.api.data_check.result",
    "Evaluation": "fedmdd_common.evaluation.results",
    "Model": "fedmdd.api.model",
    "Prediction": "fedmdd.api.model",
    "Study": "fedmdd_common.config.study",
    "Summary": "fedmdd_common.evaluation.summary",
    "adapt": "fedmdd.api.adaptation",
    "analyze": "fedmdd.api.analysis",
    "biomarkers": "fedmdd.api.analysis",
    "check": "fedmdd.api.data_check.check",
    "connect": "fedmdd.api.remote",
    "demo": "fedmdd.simulation.simulate",
    "evaluate": "fedmdd.evaluation.evaluate",
    "forget": "fedmdd.api.withdrawal",
    "load_model": "fedmdd.api.model",
    "load_study": "fedmdd_common.config.load",
    "reproduce": "fedmdd.evaluation.reproduce",
    "score": "fedmdd.evaluation.score",
    "simulate": "fedmdd.simulation.simulate",
    "split": "fedmdd.simulation.split",
    "synthesize": "fedmdd.synthetic",
    "threshold": "fedmdd.api.thresholds",
    "train": "fedmdd.api.runs",
}
__all__ = [
    "Analysis",
    "Biomarkers",
    "Card",
    "DataCheck",
    "Evaluation",
    "FedmddError",
    "Model",
    "Prediction",
    "Study",
    "Summary",
    "__version__",
    "adapt",
    "analyze",
    "biomarkers",
    "check",
    "connect",
    "demo",
    "evaluate",
    "forget",
    "load_model",
    "load_study",
    "reproduce",
    "score",
    "simulate",
    "split",
    "synthesize",
    "threshold",
    "train",
]
