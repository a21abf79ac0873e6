"""An evaluation as tables for the terminal, the report and CSV files. The first row of each is its header."""

from collections.abc import Iterator, Sequence

from fedmdd_common.evaluation.results import Evaluation, Result
from fedmdd_common.reports.cohort_tables import Rows
from fedmdd_common.statistics.records import Metrics
from fedmdd_common.statistics.titles import CLASSIFICATION_METRICS, get_metric_title

HEADLINE_METRICS = ("balanced_accuracy", "auc")
CsvRows = Iterator[Sequence[str | float]]


def format_heading(evaluation: Evaluation) -> str:
    """Return one line that describes the evaluated subjects, and the model's run or the validation design."""
    cohort = f"{evaluation.subjects} subjects ({evaluation.task.describe_target()})"
    if evaluation.synthetic:
        cohort += ", SYNTHETIC data"
    if evaluation.results[0].pooled is not None:
        cohort += ", site-stratified"
    if not (design := evaluation.design):
        return f"The model of run {evaluation.run} on {cohort}."
    folds = f"{design.folds} folds by subject" if design.folds else "one site held out at a time"
    study = evaluation.study
    training = "one private release" if study.uses_one_release else f"rounds: {study.federation.rounds}"
    sites = f"{design.sites} ({'the hospitals' if design.scheme == 'site' else design.scheme})"
    return f"{cohort}; {folds}; sites: {sites}; repeats: {design.repeats}; {training}."


def format_estimate(metrics: Metrics, name: str, *, signed: bool = False) -> str:
    """Return the metric `name` as "value (low to high)", or "n/a". `signed` always shows the sign."""
    if not (estimate := metrics.get_estimate(name)):
        return "n/a"
    (value, (low, high)), format_spec = estimate, "+z.3f" if signed else ".3f"
    return f"{value:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def build_result_rows(evaluation: Evaluation, metric_names: Sequence[str] = ()) -> Rows:
    """Return the table of each result's `metric_names`, which default to the task's headline metrics.

    A table that starts with the primary metric also has the abstention rate.
    """
    is_headline = not metric_names or metric_names[0] == evaluation.task.report_columns.headline[0]
    metric_names = metric_names or evaluation.task.report_columns.headline
    rows = [["Model", *map(get_metric_title, metric_names)]]
    rows += [
        [result.name, *(format_estimate(result, name) for name in metric_names)]
        for result in evaluation.results
    ]
    if is_headline and evaluation.results[0].abstention_rate is not None:
        rates = (result.abstention_rate for result in evaluation.results)
        cells = ["No label", *("" if rate is None else f"{rate:.0%}" for rate in rates)]
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    return rows


def build_pooled_rows(evaluation: Evaluation) -> Rows:
    """Return the table of a site-stratified evaluation's pooled metrics, and of its site-only baseline."""
    entries = [(f"{result.name}, all sites together", result.pooled) for result in evaluation.results]
    entries.append(("site-only baseline", evaluation.results[0].site_only))
    rows = [
        [label, *(format_estimate(metrics, name) for name in HEADLINE_METRICS)]
        for label, metrics in entries
        if metrics
    ]
    return [["Not site-stratified", *(CLASSIFICATION_METRICS[name] for name in HEADLINE_METRICS)], *rows]


def build_difference_rows(evaluation: Evaluation) -> Rows:
    """Return the table of the paired differences between results, with their intervals."""
    rows = [
        [
            difference.first,
            difference.second,
            *(
                format_estimate(difference, name, signed=True)
                for name in evaluation.task.report_columns.compared
            ),
        ]
        for difference in evaluation.differences
    ]
    return [
        [
            "Model",
            "Minus model",
            *(get_metric_title(name) for name in evaluation.task.report_columns.compared),
        ],
        *rows,
    ]


def build_subgroup_rows(evaluation: Evaluation, result: Result) -> Rows:
    """Return the table of the subject count and metrics of each subgroup of `result`."""
    rows = [
        [
            f"{subgroup.by}: {subgroup.group}",
            str(subgroup.subjects),
            *(format_estimate(subgroup, name) for name in evaluation.task.report_columns.subgroup),
        ]
        for subgroup in result.groups
    ]
    return [
        ["Group", "Subjects", *(get_metric_title(name) for name in evaluation.task.report_columns.subgroup)],
        *rows,
    ]


def build_paper_rows(evaluation: Evaluation) -> Rows:
    """Return the table of `reproduce`: a header, and a row for each model.

    A row has the balanced accuracy of pooled, IID and non-IID training on folds of subjects. Its last two
    cells come from the leaking split by window: the balanced accuracy by subject, and the window accuracy.
    `evaluation.design` and `evaluation.leaking` must be set.
    """
    assert evaluation.design and evaluation.leaking
    non_iid_title = f"Non-IID ({evaluation.design.scheme})"
    rows = [
        ["Model", "Subjects", "Pooled", "IID", non_iid_title, "LEAKING: by subject", "LEAKING: by window"]
    ]
    for window_result in evaluation.leaking.window_split:
        results = [result for result in evaluation.results if result.model == window_result.model]
        valid_cells = [format_estimate(result, "balanced_accuracy") for result in results] + [""] * (
            3 - len(results)
        )
        leaking_cells = [f"{window_result.balanced_accuracy:.3f}", f"{window_result.window_accuracy:.3f}"]
        rows.append([window_result.model, str(results[0].subjects), *valid_cells, *leaking_cells])
    return rows


def iter_paper_csv_rows(evaluation: Evaluation) -> CsvRows:
    """Yield the CSV rows of `build_paper_rows`, with a column that says whether the data are synthetic."""
    header, *rows = build_paper_rows(evaluation)
    yield [*header, "Synthetic"]
    yield from ([*row, _format_synthetic_flag(evaluation)] for row in rows)


def iter_result_csv_rows(evaluation: Evaluation) -> CsvRows:
    """Yield the rows of results.csv: every metric of each result, overall and in each subgroup."""
    yield ["name", "model", "mode", "by", "group", "subjects", "synthetic", *_get_metric_headers(evaluation)]
    for result in evaluation.results:
        names, synthetic = [result.name, result.model, result.mode], _format_synthetic_flag(evaluation)
        yield [*names, "", "all", result.subjects, synthetic, *_get_metric_cells(evaluation, result)]
        for subgroup in result.groups:
            yield [
                *names,
                subgroup.by,
                subgroup.group,
                subgroup.subjects,
                synthetic,
                *_get_metric_cells(evaluation, subgroup),
            ]


def iter_difference_csv_rows(evaluation: Evaluation) -> CsvRows:
    """Yield the rows of differences.csv: every metric of each paired difference."""
    yield ["first", "second", "synthetic", *_get_metric_headers(evaluation)]
    for difference in evaluation.differences:
        yield [
            difference.first,
            difference.second,
            _format_synthetic_flag(evaluation),
            *_get_metric_cells(evaluation, difference),
        ]


def iter_prediction_csv_rows(evaluation: Evaluation) -> CsvRows:
    """Yield the rows of predictions.csv: one for each result, repeat and subject. They hold subject ids."""
    rows = [
        (
            name,
            repeat,
            evaluation.subject_ids[index],
            *evaluation.task.format_prediction_row(truth, prediction),
        )
        for name, predictions in evaluation.predictions.items()
        for repeat, arrays in enumerate(zip(predictions.labels, predictions.probabilities, strict=True), 1)
        for index, truth, prediction in zip(predictions.people, *arrays, strict=True)
    ]
    yield ["name", "pass", "subject", "label", "synthetic", *(rows[0][-1] if rows else ())]
    for name, repeat, subject_id, label, columns in rows:
        yield [
            name,
            repeat,
            subject_id,
            evaluation.classes[label],
            _format_synthetic_flag(evaluation),
            *columns.values(),
        ]


def _get_metric_headers(evaluation: Evaluation) -> list[str]:
    return [
        name + suffix for name in evaluation.task.report_columns.metrics for suffix in ("", "_low", "_high")
    ]


def _get_metric_cells(evaluation: Evaluation, metrics: Metrics) -> list[str | float]:
    """Return each metric's value and interval bounds, ordered as in `_get_metric_headers`, or blanks."""
    estimates = (
        metrics.get_estimate(name) or (None, (None, None)) for name in evaluation.task.report_columns.metrics
    )
    return [
        "" if number is None else round(number, 4)
        for value, bounds in estimates
        for number in (value, *bounds)
    ]


def _format_synthetic_flag(evaluation: Evaluation) -> str:
    return "yes" if evaluation.synthetic else "no"
