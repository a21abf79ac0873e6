"""The coarse speech input for private training: a subject's mean of each MFCC and prosodic cue."""

import numpy as np

from fedmdd_common.signals.signal import CoarseInput
from fedmdd_common.signals.speech.settings import SpeechSettings

# Approximate values for adult voices, in the order of `names.get_feature_names`.
_MFCC_PRIOR_MEANS = (-45, 90)
_CUE_PRIOR_MEANS = (1.5, 0.4, 2, -2, 2.5, 0.05)
_CUE_PRIOR_STDS = (0.4, 0.2, 0.6, 1, 0.3, 0.06)


def build_coarse_input(settings: SpeechSettings) -> CoarseInput | None:
    """Return a projection that standardizes a subject's mean features with fixed, data-independent priors.

    Returns None unless `settings` has the voice features in sequence layout, without VTLN.
    """
    if (settings.features, settings.layout) != ("voice", "sequence") or settings.vtln:
        return None
    prior_stds = np.append(12 / np.sqrt(1 + np.arange(settings.mfccs) / 3), _CUE_PRIOR_STDS)
    mfcc_prior_means = np.pad(_MFCC_PRIOR_MEANS, (0, settings.mfccs))[: settings.mfccs]
    return CoarseInput(np.diag(1 / prior_stds), np.append(mfcc_prior_means, _CUE_PRIOR_MEANS))
