"""A cohort's description as rows of text. The first row of each table is its header."""

from fedmdd_common.datasets.description.records import MIN_CELL_COUNT, CohortDescription, TableOneColumn
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.signals import SIGNALS

Rows = list[list[str]]
# The description of each reason in `SubjectFlow.unusable` and `SubjectFlow.absent`.
EXCLUSION_REASONS = {
    "unlabelled": "no label of the study's classes",
    "unrecorded": "no recording or values that the study uses",
    "unreadable": "files missing or unreadable",
    "lacking": "electrodes missing",
    "unsound": "recordings corrupt, too short, flat or noisy",
    "copied": "a duplicate of another subject of the site",
    "elsewhere": "a duplicate of a subject of another site, and counted there",
    "waiting": "held back to hide who joined or left",
    "aside": "in a locked test set, or already seen by the model",
    "other signals": "only signals that too few sites have",
}
_COVARIATE_TITLES = {"sex": "Female", **{name: scale.title for name, scale in QUESTIONNAIRES.items()}}


def format_cell_count(count: int | None) -> str:
    """Return `count` as text, or "under 5" if it is None because it was suppressed."""
    return f"under {MIN_CELL_COUNT}" if count is None else str(count)


def build_flow_rows(cohort: CohortDescription) -> Rows:
    """Return the participant flow table: subjects listed, excluded by reason, usable and participating."""
    flow = cohort.flow
    unusable_rows, absent_rows = (
        [
            [f"Excluded: {EXCLUSION_REASONS[reason]}", format_cell_count(count)]
            for reason, count in counts.items()
        ]
        for counts in (flow.unusable, flow.absent)
    )
    return [
        ["Flow", "Subjects"],
        ["Listed", str(flow.listed)],
        *unusable_rows,
        ["Usable", str(flow.usable)],
        *absent_rows,
        ["Participating", str(flow.taking_part)],
    ]


def build_table_one_rows(cohort: CohortDescription) -> Rows:
    """Return Table 1: the subject count, covariates and available signals of each class and of the total."""
    columns = cohort.table_one
    rows = [["Subjects", *(format_cell_count(column.subjects) for column in columns)]]
    for name in columns[-1].details:
        is_binary = name in ("sex", *cohort.binary_covariates)
        statistic = ("%" if cohort.has_noise else "n (%)") if is_binary else "mean (SD)"
        cells = (_format_covariate(column, name, statistic) for column in columns)
        rows.append([f"{_COVARIATE_TITLES.get(name, name.capitalize())}, {statistic}", *cells])
    for signal in columns[-1].signals:
        rows.append(
            [
                f"With {SIGNALS[signal].title}",
                *(format_cell_count(column.signals[signal]) for column in columns),
            ]
        )
    return [["Table 1", *(column.name for column in columns)], *rows]


def build_equipment_rows(cohort: CohortDescription) -> Rows:
    """Return the table of recording settings, with the number of sites that have each value."""
    rows = [
        [
            f"{SIGNALS[setting.signal].title} {setting.key}",
            "; ".join(
                f"{value} at {site_count} site{'s' if site_count > 1 else ''}"
                for value, site_count in setting.sites.items()
            ),
        ]
        for setting in cohort.equipment
    ]
    return [["Equipment", "Values at the sites"], *rows]


def build_confound_rows(cohort: CohortDescription) -> Rows:
    """Return the table of the confounds that were found within or between sites."""
    return [
        ["Confound", "Where", "Finding"],
        *([confound.name, confound.where, confound.finding] for confound in cohort.confounds),
    ]


def format_untested_confounds(cohort: CohortDescription) -> str:
    """Return a sentence that names the attributes which could not be tested as confounds, and the cause."""
    return (
        f"These could not be tested as confounds: {', '.join(cohort.untested)}. A test needs a site that "
        "knows the values of two classes, and a run without privacy.epsilon."
    )


def _format_covariate(column: TableOneColumn, name: str, statistic: str) -> str:
    """Return the cell of Table 1 for the covariate `name`, with its sample size if values are missing."""
    if not (summary := column.details[name]):
        return "not shown" if column.subjects != 0 else ""
    denominator = f" of {summary.known}" if summary.known != column.subjects else ""
    if statistic == "%":  # a count with noise would look exact
        return f"{summary.mean:.0%}{denominator}"
    if statistic == "n (%)":
        return f"{summary.mean * summary.known:.0f}{denominator} ({summary.mean:.0%})"
    return f"{summary.mean:.1f} ({summary.deviation:.1f}){denominator}"
