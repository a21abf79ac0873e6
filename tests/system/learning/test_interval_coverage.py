"""The coverage of every printed classification interval, with default training on synthetic tables."""

import numpy as np
import pytest

from fedmdd_common.config.study import Study
from support.commands import FULL_SIZE
from support.coverage import fit_product_model, simulate_coverage

TRIAL_COUNT = 100


@pytest.mark.skipif(not FULL_SIZE, reason="needs FEDMDD_FULL_SIZE; test_coverage.py is the small version")
@pytest.mark.parametrize("effect", [0, 2.2])
@pytest.mark.parametrize("subject_count", [54, 300])
def test_every_interval_has_92_percent_coverage(subject_count, effect):
    """There are about 160 intervals, so each may fall short by three standard errors."""
    counter = simulate_coverage(
        Study(classes=("HC", "MDD")), subject_count, effect, TRIAL_COUNT, fit_product_model
    )
    rates = counter.get_rates()
    print(*(f"{name} {rate:.2f}" for name, rate in rates.items()), sep="\n")
    assert not {
        name: rate
        for name, rate in rates.items()
        if rate < 0.92 - 3 * np.sqrt(0.92 * 0.08 / len(counter.outcomes[name]))
    }
