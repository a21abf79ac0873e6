"""When a model abstains, and so gives a subject no label."""

import math

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.inference.out_of_distribution import compute_ood_ratios
from fedmdd_common.models.batches import SubjectInputs
from fedmdd_common.signals import SIGNALS
from fedmdd_common.statistics.operating_point import OperatingPoint
from fedmdd_common.tasks import get_task


def find_rejection_reason(subject: PreparedSubject, inputs: SubjectInputs, fitted: FittedStudy) -> str | None:
    """Return why `subject`, with the model `inputs`, is implausible or out of distribution, or None."""
    for name, summary in subject.summaries.items():
        if cause := SIGNALS[name].get_implausibility_reason(summary, fitted.study.get_signal_settings(name)):
            return f"This is not {SIGNALS[name].title}: {cause}. Check the recording."
    ratios_text = " and the ".join(  # rounded up, so that a ratio above 1 is never shown as 1.00
        f"{signal} ({math.ceil(100 * ratio) / 100:.2f} times the limit)"
        for signal, ratio in compute_ood_ratios(inputs, fitted).items()
        if ratio > 1
    )
    if not ratios_text:
        return None
    return (
        f"Out of distribution: the {ratios_text}. Check the recording. "
        "If it is valid and comes from other equipment, adapt the model with `fedmdd adapt`."
    )


def should_abstain(
    subject: PreparedSubject,
    inputs: SubjectInputs,
    outputs: Floats,
    fitted: FittedStudy,
    operating_point: OperatingPoint | None = None,
) -> bool:
    """Return whether `subject` is rejected, or their calibrated `outputs` are too close to the threshold."""
    is_undecided = get_task(fitted.study).predict_label(outputs, operating_point)[1]
    return is_undecided or bool(find_rejection_reason(subject, inputs, fitted))
