"""Synthetic subjects: their covariates, and the latent traits through which severity affects recordings."""

from dataclasses import dataclass

import numpy as np

from fedmdd.synthetic.config import SynthesisConfig
from fedmdd_common.arrays import Floats
from fedmdd_common.questionnaires import KWHO_BDI_SCALE, QUESTIONNAIRES

# The difference between the class means of each trait at effect 1, in between-subject standard deviations.
_CLASS_MEAN_DIFFERENCE = 0.9
_TRAIT_COUNT = 6


@dataclass(frozen=True)
class SyntheticSubject:
    """A synthetic subject's table row, and which signals they have."""

    id: str
    label: str
    age: int
    sex: str
    phq9: int
    bdi: int
    has_eeg: bool
    has_speech: bool
    trait_shift: float = 0  # in units of the difference between the classes at effect 1

    def sample_traits(self, effect: float, rng: np.random.Generator) -> Floats:
        """Return latent traits (6,): standard normal noise, plus a shift proportional to `effect` and PHQ-9.

        The shift is centred between the mean PHQ-9 scores of the two classes, which are 14 points apart.
        """
        severity_shift = effect * _CLASS_MEAN_DIFFERENCE * (self.phq9 - 10.5) / 14
        return rng.standard_normal(_TRAIT_COUNT) + severity_shift + _CLASS_MEAN_DIFFERENCE * self.trait_shift


def generate_subject(
    subject_id: str, *, is_patient: bool, rank: int, config: SynthesisConfig, rng: np.random.Generator
) -> SyntheticSubject:
    """Return a subject with random age, sex and questionnaire scores.

    `rank` is the subject's index within their class. It determines the severity class and any missing signal,
    so that both classes lack a signal equally often.
    """
    severity_index = (3, 2, 4)[rank % 3] if is_patient else (0, 1, 0)[rank % 3]
    position_in_class = rng.random()
    cohort_has_eeg, cohort_has_speech = config.eeg_seconds > 0, config.audio_file_count > 0
    return SyntheticSubject(
        id=subject_id,
        label="MDD" if is_patient else "HC",
        age=int(rng.integers(18, 56)),
        sex=str(rng.choice(["F", "M"])),
        phq9=_compute_questionnaire_score("phq9", severity_index, position_in_class, max_score=27),
        bdi=_compute_questionnaire_score("bdi", severity_index, position_in_class, max_score=45),
        has_eeg=cohort_has_eeg and not (cohort_has_speech and rank % 10 == 3),
        has_speech=cohort_has_speech and not (cohort_has_eeg and rank % 10 == 7),
    )


def _compute_questionnaire_score(
    questionnaire: str, severity_index: int, position_in_class: float, *, max_score: int
) -> int:
    """Return the integer score on `questionnaire` at a given position within a severity class.

    `position_in_class` (0 to 1) interpolates over the score range of the class `severity_index`. `max_score`
    is the upper end of the highest class.
    """
    edges = [
        *(KWHO_BDI_SCALE if questionnaire == "bdi" else QUESTIONNAIRES[questionnaire]).bands.values(),
        max_score + 1,
    ]
    return int(
        edges[severity_index] + position_in_class * (edges[severity_index + 1] - edges[severity_index])
    )
