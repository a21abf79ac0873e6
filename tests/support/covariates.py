"""Synthetic sites that have a subject table and no recordings, so that complete runs are fast."""

import numpy as np

from fedmdd_common.config.study import Study

TABLE_COLUMNS = ("lab.*",)
TABLE_STUDY = Study().copy_with_changes(
    classes=["HC", "MDD"],
    signals=["table"],
    table={"columns": TABLE_COLUMNS},
    training={"windows_per_subject": 8},
    federation={"rounds": 6, "gather_seconds": 0},
)


def generate_site_rows(
    subjects_per_site=36, effect=1.0, seed=0, sites=("east", "north", "west"), patient_age_offset=0
):
    """Return the rows of a synthetic subject table for each of `sites`, by site name.

    Four of the twelve `lab.*` columns depend on the PHQ-9 score, scaled by `effect`. Each site has its own
    column offsets and fraction of patients. `patient_age_offset` is added to the age of every patient.
    """
    rng, rows_by_site = np.random.default_rng(seed), {}
    for site_index, site in enumerate(sites):
        offsets, rows_by_site[site] = rng.normal(0, 0.3, 12), []
        for subject_index in range(subjects_per_site):
            is_patient = subject_index < subjects_per_site * (0.4 + 0.1 * site_index)
            phq9 = int(rng.integers(10, 28) if is_patient else rng.integers(10))
            values = offsets + rng.normal(size=12) + effect * (phq9 - 10) / 12 * (np.arange(12) < 4)
            row = {
                "subject": f"{site}-patient-{subject_index}",
                "label": "MDD" if is_patient else "HC",
                "site": site,
                "phq9": phq9,
            }
            row |= {
                "age": int(rng.integers(20, 60)) + patient_age_offset * is_patient,
                "sex": rng.choice(["F", "M"]),
            }
            rows_by_site[site].append(
                row | {f"lab.{column}": round(value, 4) for column, value in enumerate(values)}
            )
    return rows_by_site


def pool_site_rows(rows_by_site):
    """Return the rows of all sites as one list."""
    return [row for rows in rows_by_site.values() for row in rows]
