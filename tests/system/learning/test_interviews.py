"""Interviews that are spliced from real voices, in the layouts in which clinics store them."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr

import fedmdd
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech import combination
from fedmdd_common.storage.cache import get_cache_directory
from support.commands import FULL_SIZE
from support.federations import create_federation_from_rows, write_subject_rows

RATE = 16_000
STUDY = Study(classes=("HC", "MDD"), signals=("speech",), speech={"embedding": "none"})


def read_clips(directory):
    """Return each subject of `directory` with the samples of their recordings."""
    return [
        (subject, [soundfile.read(path, dtype="float32")[0] for path in subject.recordings["speech"]])
        for subject in read_cohort(directory).subjects
    ]


@pytest.fixture(scope="module")
def voices(real_data):
    """The five clips of each speaker of `read-speech`, by sex."""
    speakers = read_clips(real_data / "read-speech")
    return {sex: [clips for subject, clips in speakers if subject.label == sex] for sex in ("female", "male")}


def splice_tracks(interviewer_clips, patient_clips):
    """Return the interviewer's and the patient's track (2, samples), in which they take turns."""
    turns = [
        np.outer(np.arange(2) == speaker, clip)
        for index, patient_clip in enumerate(patient_clips)
        for speaker, clip in enumerate((interviewer_clips[index % len(interviewer_clips)], patient_clip))
    ]
    return np.concatenate(turns, axis=1)


def write_cohort(directory, files_by_subject, settings=""):
    """Write each subject's samples by file name into a directory of their own, and return the cohort."""
    for subject_id, files in files_by_subject.items():
        (directory / subject_id).mkdir(parents=True)
        for name, samples in files.items():
            soundfile.write(directory / subject_id / name, np.transpose(samples), RATE)
    write_subject_rows(
        directory, [{"subject": name, "label": "HC", "audio": name} for name in files_by_subject]
    )
    if settings:
        (directory / "data-settings.toml").write_text(settings)
    return read_cohort(directory)


def get_usable_seconds(prepared_cohort):
    return {prepared.subject.id: prepared.usable_seconds["speech"] for prepared in prepared_cohort.subjects}


def test_recurring_interviewers_are_removed_and_the_patients_are_kept(tmp_path, voices, monkeypatch):
    """Two interviewers, a woman and a man, each speak with patients of both sexes."""
    patients = [
        clips for pair in zip(voices["female"][1:], voices["male"][1:], strict=False) for clips in pair
    ][: 30 if FULL_SIZE else 12]
    tracks = [
        splice_tracks(voices[("female", "male")[index // 2 % 2]][0], clips)
        for index, clips in enumerate(patients)
    ]
    tracks_by_length = {pair.shape[1] // 320: pair for pair in tracks}
    compute_block_gains, fractions = combination.compute_block_gains, []

    def record_kept_speech(blocks, silence_db, is_allowed=None):
        gains = compute_block_gains(blocks, silence_db, is_allowed)
        if is_allowed is not None:
            is_speech = compute_block_gains(blocks, silence_db) > 0
            is_active = tracks_by_length[len(blocks)][:, : blocks.size].reshape(2, *blocks.shape).any(axis=2)
            fractions.append([(gains[is_speech & mask] > 0).mean() for mask in is_active])
        return gains

    monkeypatch.setattr(combination, "compute_block_gains", record_kept_speech)
    cohort = write_cohort(
        tmp_path, {f"s{index}": {"a.wav": pair.sum(axis=0)} for index, pair in enumerate(tracks)}
    )
    prepared = prepare_cohort(cohort, STUDY)
    # A dialogue that was left out keeps no patient, and one that was taken for a monologue keeps both.
    fractions += [[0, 0]] * (len(tracks) - len(prepared.subjects)) + [[1, 1]] * (
        len(prepared.subjects) - len(fractions)
    )
    interviewer_kept, patient_kept = np.mean(fractions, axis=0)
    print(
        f"Removed {1 - interviewer_kept:.3f} of the interviewer, and kept {patient_kept:.3f} of the patient"
    )
    assert interviewer_kept < 0.1 and patient_kept > 0.85
    subset = prepare_cohort(replace(cohort, subjects=cohort.subjects[:1], settings=prepared.settings), STUDY)
    assert np.array_equal(subset.subjects[0].windows["speech"], prepared.subjects[0].windows["speech"])


def test_single_speakers_rarely_lose_speech_or_get_a_warning(tmp_path, voices):
    files = {
        f"{sex}{index}": {"a.wav": np.concatenate(clips)}
        for sex in voices
        for index, clips in enumerate(voices[sex])
    }
    problems = prepare_cohort(write_cohort(tmp_path, files), STUDY).problems
    assert len({problem.subject for problem in problems if problem.severity != "note"}) <= len(files) / 30


def test_every_layout_of_a_meeting_gives_the_patients_speech_once(tmp_path, voices):
    interviewer, patients = voices["male"][0], voices["female"][:5]
    tracks = [splice_tracks(interviewer[1:], clips) for clips in patients]
    layouts = {
        "mix": {"a.wav": tracks[0].sum(axis=0)},
        "channels": {"a.wav": np.array([[1, 0.1], [0.1, 0.5]]) @ tracks[1]},
        "tracks": {"a.wav": tracks[2][0], "b.wav": tracks[2][1]},
        "meeting": {
            "a.wav": tracks[3][0],
            "b.wav": tracks[3][1],
            "mix.wav": tracks[3].sum(axis=0),
            "video.mp3": np.pad(tracks[3].sum(axis=0), (9000, 0)),
        },
        "transcript": {"a.wav": tracks[4].sum(axis=0)},
    }
    cohort = write_cohort(tmp_path / "data", layouts, 'interviewers = ["staff.wav"]')
    soundfile.write(tmp_path / "data" / "staff.wav", np.concatenate(interviewer[:2]), RATE)
    edges = (
        np.cumsum(
            [
                0,
                *(
                    len(clip)
                    for index, own in enumerate(patients[4])
                    for clip in (interviewer[1 + index % 4], own)
                ),
            ]
        )
        / RATE
    )
    (tmp_path / "data" / "transcript" / "a.rttm").write_text(
        "".join(
            f"SPEAKER a 1 {start} {end - start} <NA> <NA> SPEAKER_0{index % 2} <NA> <NA>\n"
            for index, (start, end) in enumerate(pairwise(edges))
        )
    )
    alone = write_cohort(
        tmp_path / "alone",
        {name: {"a.wav": np.concatenate(clips)} for name, clips in zip(layouts, patients, strict=True)},
        "single_speaker = true",
    )
    expected = get_usable_seconds(prepare_cohort(alone, STUDY))
    prepared = prepare_cohort(cohort, STUDY)
    assert get_usable_seconds(prepared) == pytest.approx(expected, rel=0.12), prepared.problems


def test_an_unclear_patient_is_left_out_with_a_remedy(tmp_path, voices):
    tracks = splice_tracks(voices["male"][0], voices["female"][0])
    cohort = write_cohort(
        tmp_path, {"meeting": {"a.wav": tracks[0], "b.wav": tracks[1], "mix.wav": tracks.sum(axis=0)}}
    )
    prepared = prepare_cohort(cohort, STUDY)
    assert not prepared.subjects and len(prepared.problems) >= 3
    assert any(
        "voices, and it is unclear" in str(problem) and "interviewers in data-settings" in str(problem)
        for problem in prepared.problems
    )
    (tmp_path / "data-settings.toml").write_text('interviewers = ["meeting/mix.wav"]')
    with pytest.raises(FedmddError, match=r"mix\.wav, under interviewers .* holds . voices"):
        prepare_cohort(read_cohort(tmp_path), STUDY)
    (tmp_path / "data-settings.toml").write_text(
        f'interviewers = [{{ file = "meeting/mix.wav", end = {len(voices["male"][0][0]) / RATE} }}]'
    )
    assert [
        path.name
        for path in prepare_cohort(read_cohort(tmp_path), STUDY).subjects[0].subject.recordings["speech"]
    ] == ["b.wav"]


def test_music_and_wrong_rates_are_named_as_not_speech(tmp_path, voices):
    seconds, speech = np.arange(RATE // 2) / RATE, np.concatenate(voices["female"][0])
    notes = 220 * 2 ** (np.random.default_rng(0).integers(0, 12, 24) / 12)
    melody = np.concatenate(
        [
            sum(np.sin(2 * np.pi * hz * k * seconds) / k for k in range(1, 7)) * np.exp(-3 * seconds)
            for hz in notes
        ]
    )
    files = {
        "music": melody / 4,
        "slow": soxr.resample(speech, RATE / 3, RATE),
        "fast": soxr.resample(np.tile(speech, 2), RATE * 3, RATE),
    }
    problems = prepare_cohort(
        write_cohort(tmp_path, {name: {"a.wav": samples} for name, samples in files.items()}), STUDY
    ).problems
    messages = {problem.subject: problem.message for problem in problems if "speech" in problem.message}
    assert (
        "music" in messages["music"] and "too slowly" in messages["slow"] and "too fast" in messages["fast"]
    )


@pytest.mark.parametrize(
    ("name", "subject_id", "message"),
    [
        ("two-voices-mono", "interview", "holds two voices"),
        ("audio-wrong-header-rate", "slowed", "not natural speech"),
    ],
)
def test_faulty_directories_are_named(real_data, name, subject_id, message):
    (problem,) = [item for item in fedmdd.check(real_data / "faults-0.4" / name).problems if item.subject]
    assert problem.subject == subject_id and message in problem.message


def test_a_daic_woz_transcript_selects_the_participant(real_data):
    check = fedmdd.check(real_data / "faults-0.4" / "interview-with-transcript")
    assert 2 < check.people[0].usable_seconds["speech"] <= 6 < check.people[0].recorded_seconds["speech"]


def test_forgetting_a_subject_removes_their_voice_from_the_cache(tmp_path, voices, monkeypatch):
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path / "cache"))
    cohort = write_cohort(
        tmp_path / "a", {"s0": {f"{index}.wav": clip for index, clip in enumerate(voices["male"][3])}}
    )
    (node,) = create_federation_from_rows(
        tmp_path, {"a": [{"subject": "s0", "label": "HC", "audio": "s0"}]}, STUDY
    ).nodes
    prepare_cohort(cohort, STUDY)

    def count_speech_entries():
        return sum(
            b'"usable_seconds"' in path.read_bytes() for path in get_cache_directory().rglob("*.safetensors")
        )

    assert count_speech_entries() == 6  # the voices of five recordings, and the features
    fedmdd.forget("s0", home=node.directory)
    assert count_speech_entries() == 0


def test_joining_clips_or_adding_an_interviewer_barely_moves_a_prediction(tmp_path, real_data):
    """The interviewer is as loud as each patient, as on one microphone."""
    fedmdd.simulate(real_data / "sad-speech", sites=1, out=tmp_path / "run")
    model, speakers = fedmdd.load_model(tmp_path / "run"), read_clips(real_data / "sad-speech")
    neutral_clips = next(clips for subject, clips in speakers if subject.id == "emodb-03")
    speakers = [pair for pair in speakers if pair[0].id != "emodb-03"][:: 1 if FULL_SIZE else 3]
    layouts = {
        "clips": lambda clips: {f"{index}.wav": clip for index, clip in enumerate(clips)},
        "joined": lambda clips: {"a.wav": np.concatenate(clips)},
        "levelled": lambda clips: {
            f"{index}.wav": np.pad(clip / np.abs(clip).max() / (2 + index), RATE)
            for index, clip in enumerate(clips)
        },
        "interview": lambda clips: {
            "a.wav": splice_tracks([clip * np.abs(clips[0]).max() for clip in neutral_clips], clips).sum(
                axis=0
            )
        },
    }
    logits = {}
    for name, arrange in layouts.items():
        write_cohort(tmp_path / name, {subject.id: arrange(clips) for subject, clips in speakers})
        predictions = model.predict_folder(tmp_path / name).values()
        logits[name] = np.array([np.log(np.divide(*result.probabilities.values())) for result in predictions])
    shifts = {
        name: np.abs(values - logits["clips"]) / logits["clips"].std() for name, values in logits.items()
    }
    print({name: (values.mean().round(2), values.max().round(2)) for name, values in shifts.items()})
    assert max(values.mean() for values in shifts.values()) < 0.15 and max(map(np.max, shifts.values())) < 0.5


@pytest.mark.parametrize(
    ("edit", "severity", "message"),
    [
        (lambda rows: rows, None, None),
        (lambda rows: rows[:2], "warning", "transcript may be incomplete"),
        (
            lambda rows: [(start + 4, end + 4, name) for start, end, name in rows],
            "error",
            "go on after its end",
        ),
        (
            lambda rows: [
                (start, end, "Patient" if name == "Doctor" else "Doctor") for start, end, name in rows
            ],
            "error",
            "names an interviewer's voice",
        ),
        (
            lambda rows: [(start, end, "") for start, end, _ in rows],
            "warning",
            "is not used as its transcript",
        ),
    ],
)
def test_a_transcript_that_does_not_fit_is_named(tmp_path, voices, edit, severity, message):
    clips = [clip for pair in zip(voices["male"][0], voices["female"][0], strict=True) for clip in pair]
    cohort = write_cohort(tmp_path, {"s": {"a.wav": np.concatenate(clips)}}, 'interviewers = "staff.wav"')
    soundfile.write(tmp_path / "staff.wav", np.concatenate(voices["male"][0][:2]), RATE)
    edges = np.cumsum([0, *map(len, clips)]) / RATE
    rows = edit([(*pair, ("Doctor", "Patient")[index % 2]) for index, pair in enumerate(pairwise(edges))])
    (tmp_path / "s/a.csv").write_text(
        "start,end,speaker\n" + "".join("{},{},{}\n".format(*row) for row in rows)
    )
    problems = prepare_cohort(read_cohort(cohort.directory), STUDY).problems
    assert [problem.severity for problem in problems] == [severity] * bool(severity)
    assert all(message in problem.message for problem in problems)
