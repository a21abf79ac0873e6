"""The site-stratified rank tests of confounds, and the recording dates that they use."""

from datetime import date

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import fedmdd
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.attributes import Attribute
from fedmdd_common.datasets.cohort.dates import parse_date_column
from fedmdd_common.datasets.description import noisy
from fedmdd_common.datasets.description.associations import iterate_associations, sum_associations
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.subjects import Subject
from support.recordings import generate_eeg, overwrite_bytes, write_edf

ATTRIBUTE = Attribute("equipment", "setting", lambda prepared: prepared.score)
CALIBRATION = noisy.get_fields(Study(classes=("HC", "MDD")), ["eeg"])["associations"][1]
NOISE_STD = CALIBRATION.sensitivity / CALIBRATION.cost**0.5


def sum_site(values, labels):
    subjects = [
        PreparedSubject(Subject("", None, {}), int(label), {}, {}, {}, frozenset(), score=float(value))
        for value, label in zip(values, labels, strict=True)
    ]
    return sum_associations(subjects, [ATTRIBUTE], 2)


def find_association(sites, rng=None):
    """Return the association over `sites`, which are (values, labels) pairs, with noise if `rng` is given."""
    sums = [sum_site(*site) for site in sites]
    statistics, scales = (sum(item[name] for item in sums) for name in sums[0])
    statistics += rng.normal(0, NOISE_STD, statistics.shape) if rng else 0
    return next(iterate_associations(statistics, scales, NOISE_STD if rng else 0, [ATTRIBUTE], 2))


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=2, max_size=20), st.integers(-1, 5))
def test_statistic_gives_the_auc_and_one_subject_moves_it_by_at_most_one(pairs, other_value):
    values, labels = np.array([(0, 0), (1, 1), *pairs]).T
    auc = roc_auc_score(labels, values)
    assert find_association([(values, labels)]).auc == pytest.approx(max(auc, 1 - auc))
    change = (
        sum_site(values, labels)["associations"]
        - sum_site([*values[:-1], other_value], labels)["associations"]
    )
    assert np.abs(change).max() <= 1 + 1e-9


@pytest.mark.parametrize(("site_count", "site_size", "patient_count"), [(4, 14, 7), (4, 14, 2), (30, 5, 1)])
def test_false_findings_are_rare(site_count, site_size, patient_count):
    """The level is 0.005, so 1,000 trials have a mean of at most 5 findings, and more than 12 once in 500."""
    rng, labels = np.random.default_rng(0), np.arange(site_size) < patient_count
    associations = [
        find_association([(rng.lognormal(size=site_size), labels) for _ in range(site_count)], rng)
        for _ in range(1000)
    ]
    assert sum(association.is_significant for association in associations) <= 12


def test_a_confound_too_weak_for_each_site_is_found_over_four():
    """A difference of 1.2 standard deviations, such as 12 years, is found in about three trials of four."""
    rng, labels = np.random.default_rng(0), np.arange(14) % 2
    trials = [[(rng.normal(1.2 * labels), labels) for _ in range(4)] for _ in range(200)]
    assert np.mean([find_association(sites, rng).is_significant for sites in trials]) > 0.6
    assert np.mean([find_association(sites[:1]).is_significant for sites in trials]) < 0.15


def test_a_small_site_reports_a_strong_difference_as_possible():
    association = find_association([([1] * 6 + [0] * 7 + [1], [1] * 7 + [0] * 7)])
    assert association.is_possible and not association.is_significant


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d 10:30",
        "%Y%m%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%Y年%m月%d日",
    ],
)
@given(dates=st.lists(st.dates(date(1990, 1, 1), date(2026, 1, 1)), max_size=5))
def test_dates_are_read_in_any_spelling(date_format, dates):
    expected = {f"{day:{date_format}}": day for day in [date(2013, 4, 25), date(2013, 4, 5), *dates]}
    assert parse_date_column([*expected, "soon", "12", "April"]) == expected


@pytest.mark.parametrize("texts", [["04/05/2013", "06/07/2013"], ["25/04/2013", "04/25/2013", "04/05/2013"]])
def test_an_unknown_order_of_day_and_month_is_refused(texts):
    with pytest.raises(FedmddError, match="day or the month first"):
        parse_date_column(texts)


@pytest.mark.parametrize("is_anonymised", [False, True])
def test_header_dates_that_follow_the_label_are_a_confound(tmp_path, is_anonymised):
    rows = []
    for index in range(12):
        path = write_edf(tmp_path / f"{index}.edf", generate_eeg(index))
        overwrite_bytes(
            path, 168, b"01.01.85" if is_anonymised else b"%02d.05.1%d" % (index + 1, 1 + 2 * (index % 2))
        )
        rows.append(f"s{index},{('HC', 'MDD')[index % 2]},{path.name}")
    (tmp_path / "subjects.csv").write_text("\n".join(["subject,label,eeg", *rows]))
    check = fedmdd.check(tmp_path, study="frontal")
    messages = [problem.message for problem in check.problems if "recording period" in problem.message]
    assert len(messages) == (not is_anonymised) and not any("2013" in message for message in messages)
    assert ("recording period" in check.description.untested) == is_anonymised
