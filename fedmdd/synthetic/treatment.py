"""Synthetic treatment: each patient's arm, response and visits."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedmdd.synthetic.config import SynthesisConfig
from fedmdd.synthetic.subject_generator import SyntheticSubject

_RESPONSE_RATES = (0.4, 0.55)  # in the placebo arm and in the active arm


def generate_visits(
    subject: SyntheticSubject, config: SynthesisConfig, rng: np.random.Generator
) -> Iterator[tuple[SyntheticSubject, dict[str, str | int]]]:
    """Yield `subject` as they are at each visit, with that row's further cells. A control has one visit.

    The recordings at follow-up depend on the response, but not on the lower scores.
    """
    if config.response_effects is None:
        yield subject, {}
        return
    baseline_score = round(1.2 * subject.phq9 + rng.integers(4))
    if subject.label == "HC":
        yield subject, {"visit": "baseline", "hamd": baseline_score}
        return
    arm = int(rng.integers(2))
    is_responder = rng.random() < _RESPONSE_RATES[arm]
    follow_up_score = int(baseline_score * (rng.uniform(0.1, 0.5) if is_responder else rng.uniform(0.6, 1.1)))
    baseline_shift, follow_up_shift = (effect * (is_responder - 0.5) for effect in config.response_effects)
    yield (
        replace(subject, trait_shift=baseline_shift),
        {"visit": "baseline", "hamd": baseline_score, "arm": arm},
    )
    yield (
        replace(subject, trait_shift=follow_up_shift),
        {"visit": "week8", "hamd": follow_up_score, "arm": arm, "phq9": "", "bdi": ""},
    )
