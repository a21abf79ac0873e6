"""Sites with default policies whose subject tables a test can edit.

The EEG is synthetic noise.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import soundfile

from fedmdd.simulation.homes import enrol_node_locally
from fedmdd_client.governance.policy import Policy, write_policy
from fedmdd_common.config.study import Study
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_server.home import ServerHome
from support.federations import SHORT_TIMEOUTS, LocalFederation, approve_pending
from support.hospitals import write_eeg

STUDY = Study().copy_with_changes(
    classes=["HC", "MDD"],
    eeg={"channels": ["Fp1", "Fp2"]},
    speech={"embedding": "none"},
    model={"encoder": "linear"},
    training={"windows_per_subject": 2},
    federation={"rounds": 2, **SHORT_TIMEOUTS},
)


@dataclass(frozen=True)
class FakeSubject:
    """One row of a site's subject table. `true_id` and `recording_index` seed the subject's recordings."""

    true_id: int  # unlike `id`, it never changes
    id: str
    label: str
    phq9: int
    has_audio: bool = False
    recording_index: int = 0


class Consortium:
    """A server and in-process sites named "a", "b" and so on, with `site_sizes` subjects each."""

    def __init__(self, directory, site_sizes=(12, 12, 12, 12), **policy):
        self.directory, self._true_ids, self.tables = directory, itertools.count(), {}
        self.server, self.nodes = ServerHome.create(directory / "server", reserve_loopback_address()), {}

        for site, subject_count in zip("abcdefghijkl", site_sizes, strict=False):
            (directory / site).mkdir()
            self.write_table(
                site, [self.create_subject(("HC", "MDD")[index % 2]) for index in range(subject_count)]
            )
            self.enrol_site(site, f"node-{site}", **policy)

    def enrol_site(self, site, directory_name, **policy):
        """Enrol `site` with the node directory `directory_name` and the settings in `policy`."""
        self.nodes[site] = enrol_node_locally(
            self.server, site, self.directory / directory_name, self.directory / site, Policy(**policy)
        )

    def set_policy(self, sites, **policy):
        """Replace the policy of each of `sites` with the defaults plus the settings in `policy`."""
        for site in sites:
            write_policy(self.nodes[site].policy_file, Policy(**policy))

    def create_subject(self, label, **fields) -> FakeSubject:
        """Return a new subject with `label` and a matching PHQ-9 score, who is in no table yet."""
        true_id = next(self._true_ids)
        phq9 = true_id % 5 + (10 if label == "MDD" else 0)
        return FakeSubject(true_id, f"p{true_id}", label, **{"phq9": phq9} | fields)

    def write_table(self, site, subjects):
        """Replace the subject table of `site` with `subjects`, and create their missing recordings."""
        self.tables[site], rows = subjects, ["subject,label,phq9,eeg,audio"]
        for subject in subjects:
            rng, eeg_path = (
                np.random.default_rng([subject.true_id, subject.recording_index]),
                self.directory / site / f"{subject.true_id}-{subject.recording_index}.edf",
            )
            if not eeg_path.exists():
                rhythm = 15 * np.sin(np.arange(1280) / 2)  # or the recording is left out as white noise
                write_eeg(eeg_path, rng.normal(0, 20, (2, 1280)) + rhythm, ["Fp1", "Fp2"], 128)
            if subject.has_audio and not (audio_path := eeg_path.with_suffix(".wav")).exists():
                time = np.arange(32_000) / 16_000
                voice = np.sign(np.sin(2 * np.pi * rng.uniform(100, 200) * time)) * (np.sin(9 * time) > -0.5)
                soundfile.write(audio_path, 0.1 * voice + rng.normal(0, 1e-3, len(time)), 16_000)
            audio_name = f"{eeg_path.stem}.wav" if subject.has_audio else ""
            rows.append(f"{subject.id},{subject.label},{subject.phq9},{eeg_path.name},{audio_name}")
        (self.directory / site / "subjects.csv").write_text("\n".join(rows))

    def update_subject(self, site, index, **fields):
        """Set `fields` of the subject in row `index` of the table of `site`."""
        table = self.tables[site]
        self.write_table(
            site, [replace(subject, **fields) if subject is table[index] else subject for subject in table]
        )

    def build_federation(self, sites=None) -> LocalFederation:
        """Return an in-process federation of `sites`, or of all sites."""
        return LocalFederation(self.server, [self.nodes[site] for site in sites or self.nodes], STUDY)

    def execute_run(self, interceptor=None, sites=None, queued_run=None, **changes):
        """Execute `queued_run`, or a new run of `STUDY` with `changes`, and return its record.

        Only `sites` take part, by default all. If given, `interceptor(site, message, get_reply)` supplies
        each reply.
        """
        local = self.build_federation(sites)
        return (
            local.execute_queued_run(queued_run, interceptor)
            if queued_run
            else local.run(interceptor, **changes)
        )

    def approve_pending(self, sites=None):
        """Approve all that is waiting at `sites`, or at every site, and return the kinds that were
        approved.
        """
        return [kind for site in sites or self.nodes for kind in approve_pending(self.nodes[site])]
