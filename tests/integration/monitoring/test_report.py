import json
import re

from fedmdd_common.reports.training import render_training_report
from fedmdd_server.store.events import RoundDone
from support.fake_runs import add_rounds, finish_fake_run, start_fake_run


def render_and_parse_report(summary):
    """Render the report of `summary`. Return the HTML of its <main> and each chart's figure by title."""
    main_html = render_training_report(summary).partition("<main")[2].partition("</main>")[0]
    charts = re.findall(r"aria-label=\"([^\"]*)\" data-figure='([^']*)'", main_html)
    return main_html, {title: json.loads(figure) for title, figure in charts}


def test_report_of_private_run_shows_privacy_budget_and_no_learning_curves(home):
    add_rounds(run := start_fake_run(home, privacy={"epsilon": 4, "delta": 1e-6}), ["a"], 2)
    rounds = [
        dict(round_result) | {"loss": None, "validation": None, "epsilon": round_result.round}
        for round_result in run.list_events(RoundDone)
    ]
    privacy = {"secure_aggregation": True, "min_sites": 3, "epsilon": 3.987, "delta": 1e-6}
    main_html, charts = render_and_parse_report(
        finish_fake_run(run, rounds=rounds, privacy=privacy, notes=["Counts are noisy."])
    )
    assert "3.99 of 4" in main_html and "1e-06" in main_html and "Counts are noisy." in main_html
    assert list(charts) == ["Confusion matrix", "ROC curve", "Privacy spent"]
    assert charts["Privacy spent"]["data"][0]["y"] == [1, 2]


def test_report_notes_missing_test_set_and_omits_synthetic_notice_for_real_data(home):
    add_rounds(run := start_fake_run(home), ["a"], 2)
    main_html, charts = render_and_parse_report(finish_fake_run(run, test=None, synthetic=False))
    assert "the model has no test metrics" in main_html and "Synthetic" not in main_html
    assert list(charts) == ["Loss", "Validation metric"]
