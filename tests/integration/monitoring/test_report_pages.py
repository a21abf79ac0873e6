"""The text and the charts of report pages, and exported evaluations in the dashboard."""

import html
import json
import re
from contextlib import closing
from datetime import date

import pytest

import fedmdd
from fedmdd_common.config.job import JobSettings
from fedmdd_common.models.explanation import Explanation, FeatureAttribution
from fedmdd_common.reports.explanation import render_explanation
from fedmdd_common.reports.rendering import format_code_spans
from fedmdd_server.jobs import get_job_runner
from fedmdd_server.jobs.export import build_run_files, export_run
from fedmdd_server.monitoring.dashboard.archive import add_run_directory
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.database import Store
from fedmdd_server.store.runs import RunRecord, list_runs
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows, pool_site_rows
from support.federations import create_federation_from_rows, write_subject_rows
from support.jobs import queue_test_job


@pytest.fixture
def federation(tmp_path):
    return create_federation_from_rows(
        tmp_path, generate_site_rows(), TABLE_STUDY, table_columns=TABLE_COLUMNS
    )


def test_a_test_updates_each_hospitals_card_and_the_pages_name_their_subject(federation, tmp_path):
    run = federation.run(job=JobSettings(test=False))
    card_path = federation.nodes[0].get_run_directory(run.id) / "card.txt"
    assert "locked" in card_path.read_text()
    federation.execute_queued_run(queue_test_job(federation.server.store, run.id))
    assert (
        card_path.read_bytes() == build_run_files(run)["card.txt"]
        and "would get no label" in card_path.read_text()
    )
    text = re.sub(r"(?s)<script.*?</script>", "", build_run_files(run)["report.html"].decode())
    assert "`" not in text and "<code>fedmdd adapt</code>" in text
    assert "We analysed 108 subjects at 3 sites" in text and "FedAvg for 6 rounds" in text
    fedmdd.load_model(card_path.parent).predict(table={"lab.0": 1}, explain=tmp_path / "page.html")
    assert f"Predicted on {date.today()}" in (tmp_path / "page.html").read_text()


def test_code_spans_keep_markup_as_text():
    assert format_code_spans("Run `<b>` & `stop") == "Run <code>&lt;b&gt;</code> &amp; `stop"


def test_attribution_charts_have_a_colour_bar_distinct_ticks_and_colours_by_sign():
    families = [
        FeatureAttribution(signal="eeg", family=name, place=None, value=value, evidence=None)
        for name, value in (("alpha", 0.004), ("beta", -0.002))
    ]
    explanation = Explanation(
        findings=families, signals={"eeg": 1}, families=families, maps={"alpha": {"Cz": 0.004}}
    )
    scalp_map, bars = (
        json.loads(html.unescape(text))
        for text in re.findall("data-figure='(.*?)'", render_explanation(explanation))
    )
    marker = scalp_map["data"][1]["marker"]
    assert marker["colorbar"]["tickformat"] == bars["layout"]["xaxis"]["tickformat"] == "~%"
    assert bars["data"][0]["marker"]["color"] == [marker["colorscale"][-1][1], marker["colorscale"][0][1]]


def test_dashboard_imports_exported_and_local_evaluations(federation, tmp_path):
    export_run(
        federation.run(job=JobSettings(name="evaluate", folds=2, baselines=False)), tmp_path / "exported"
    )
    data_directory = write_subject_rows(tmp_path / "pooled", pool_site_rows(generate_site_rows()))
    evaluation = fedmdd.evaluate(
        data_directory, study=TABLE_STUDY, folds=2, modes=["pooled"], workers=1, out=tmp_path / "local"
    )
    with closing(Store(tmp_path / "store.db", create=True)) as store:
        for name in ("exported", "local", "local"):
            add_run_directory(store, tmp_path / name)
        _, local = list_runs(store)
        assert Monitor(store).get_results(local).scores.auc == evaluation.results[0].auc
        run = RunRecord(store, local.id)
        assert "Nadeau and Bengio" in get_job_runner(run).render_results(run)
        (tmp_path / "local" / "evaluation.json").write_text('{"format": 1}')
        with pytest.raises(fedmdd.FedmddError, match=r"evaluation\.json is damaged"):
            add_run_directory(store, tmp_path / "local")
