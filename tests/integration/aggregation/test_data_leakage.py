"""Checks that nothing the server receives, stores or logs in a default run contains site-private data."""

import logging

import edfio
import numpy as np
import pytest

from fedmdd_client import site as site_module
from fedmdd_common.config.study import Study
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.protocol import frames
from fedmdd_common.protocol.messages import Packet
from fedmdd_server.jobs.export import export_run
from fedmdd_server.store.events import SiteFailed
from support.federations import SHORT_TIMEOUTS, create_federation, get_message_step, load_run_model

# Long enough that masked bytes will not contain them by chance.
SECRETS = ["SUBJECTID", "FILENAME", "PATIENTHEADER", "WARDDIRECTORY"]


def write_cohort_with_secrets(directory):
    """Write an EEG cohort with `SECRETS` in its subject ids, file names and EDF headers."""
    directory.mkdir()
    rng, rows = np.random.default_rng(0), ["subject,label,eeg"]
    for index in range(30):
        signals = [
            edfio.EdfSignal(
                rng.normal(0, 20, 2560) + 15 * np.sin(np.arange(2560) / 2), 128, label=f"EEG {name}"
            )
            for name in ("Fp1", "Fp2")
        ]
        edfio.Edf(signals, patient=edfio.Patient(name="PATIENTHEADER")).write(
            directory / f"FILENAME{index}.edf"
        )
        rows.append(f"SUBJECTID{index},{['HC', 'MDD'][index % 2]},FILENAME{index}.edf")
    (directory / "subjects.csv").write_text("\n".join(rows))
    return directory


def test_server_receives_only_masked_vectors_and_no_identifiers(tmp_path, monkeypatch, caplog):
    data_directory = write_cohort_with_secrets(tmp_path / "WARDDIRECTORY")
    local_federation = create_federation(
        tmp_path,
        data_directory,
        Study().copy_with_changes(federation={"rounds": 2, **SHORT_TIMEOUTS}),
        site_count=5,
    )
    # Give site-5 an unreadable table.
    (local_federation.nodes[4].settings.data / "subjects.csv").write_text("SUBJECTID0,FILENAME0.edf")
    (data_directory / "FILENAME3.edf").write_bytes(b"PATIENTHEADER" * 99)
    received_frames, uploads, unmasked_by_site, compute_site_vector = (
        [],
        [],
        {},
        site_module.compute_site_vector,
    )

    def record_contribution(request, cohort, mechanism, **options):
        site = cohort.site
        if site == "site-4" and request.round == 2:
            raise RuntimeError(f"SUBJECTID1 in {data_directory}/FILENAME1.edf of PATIENTHEADER")
        result = compute_site_vector(request, cohort, mechanism, **options)
        encoding = get_stage(request).get_vector_layout(request).create_encoding(4)
        unmasked_by_site[site] = request.stage, encoding, encoding.encode(result[0])
        return result

    def intercept_message(site, message, get_reply):
        reply = get_reply()
        received_frames.append(frames.serialise_message(reply))
        if (
            not reply.has_error()
            and get_message_step(message) != "roster"
            and (body := Packet.from_record(reply.content).body)
        ):
            assert get_message_step(message) == "sum"
            stage, encoding, unmasked = unmasked_by_site[site]
            uploads.append((stage, unmasked, encoding.parse_words(body)))
        return reply

    monkeypatch.setattr(site_module, "compute_site_vector", record_contribution)
    with caplog.at_level(logging.DEBUG):
        run = local_federation.run(intercept_message)
    load_run_model(run)
    export_run(run, local_federation.server.directory / "run")
    assert {event.site for event in run.store.list_events(SiteFailed)} == {"site-4", "site-5"}

    stored_contents = [
        path.read_bytes() for path in local_federation.server.directory.rglob("*") if path.is_file()
    ]
    server_records = [record for record in caplog.records if not record.name.startswith("fedmdd_client")]
    server_bytes = b"".join(
        [
            *received_frames,
            *stored_contents,
            *(logging.Formatter().format(record).encode() for record in server_records),
        ]
    )
    for secret in SECRETS:
        assert secret in caplog.text  # positive control: the sites' own logs contain it
        assert secret.encode() not in server_bytes

    assert {stage for stage, _, _ in uploads} >= {"count", "scaling-step", "train", "validate", "test"}
    for stage, unmasked, upload in uploads:
        assert not (upload[0] == unmasked[0]).any()
        if stage == "train":
            assert np.corrcoef(unmasked[1], upload[1])[0, 1] == pytest.approx(
                0, abs=5 / np.sqrt(len(unmasked[1]))
            )
