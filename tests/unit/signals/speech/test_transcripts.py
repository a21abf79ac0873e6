"""Transcripts as people and programs save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech.speakers.transcripts import (
    Turn,
    classify_speaker,
    find_transcripts,
    read_turns,
)

EXPECTED = [Turn(0, 1.5, "ellie"), Turn(61.5, 63, "participant")]
TABLE = 'start_time\tstop_time\tspeaker\tvalue\n0\t1.5\tEllie\t"hi\n61.5\t63\tParticipant\tyes, well\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("300_TRANSCRIPT.csv", TABLE.encode()),
        ("300_AUDIO.csv", b"start,duration,who\n0,1.5,Ellie\n61.5,1.5,Participant"),
        (
            "300_AUDIO.srt",
            b"1\n00:00:00,000 --> 00:00:01,500\nEllie: hi\n\n00:01:01,500 --> 00:01:03,000\nParticipant: a",
        ),
        ("300_AUDIO.tsv", TABLE.replace("\n", "\r\n").encode("utf-16")),
        (
            "300_transcript.CSV",
            "Interview 3\n\nSpeaker;Start (s);End (s)\nELLIE;0;1,5\n;;\nParticipant ;01:01,5;1:03\n".encode(
                "utf-8-sig"
            ),
        ),
        (
            "300_AUDIO.rttm",
            b";; a comment\nSPEAKER f 1 0 1.5 <NA> <NA> Ellie <NA>\n"
            b"SPEAKER f 1 61.5 1.5 <NA> <NA> Participant <NA>",
        ),
        (
            "300_AUDIO.transcript.vtt",
            b"WEBVTT\n\n1\n00:00.000 --> 00:01.500\nEllie: hi\n\n"
            b"00:01:01.500 --> 00:01:03.000\n<v Participant>yes: well",
        ),
    ],
)
def test_every_format_gives_the_same_turns(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (path,) = find_transcripts(tmp_path / "300_AUDIO.wav")
    assert read_turns(path) == EXPECTED


def test_a_table_of_other_data_has_no_turns_and_a_broken_row_is_an_error(tmp_path):
    (path := tmp_path / "a.csv").write_text("frame,pitch\n1,200\n")
    assert read_turns(path) == []
    path.write_text(TABLE.replace("61.5", "nan"))
    with pytest.raises(FedmddError, match=r"a\.csv in which 'nan' is not a time"):
        read_turns(path)


@given(
    st.sampled_from([".csv", ".rttm", ".vtt"]),
    st.lists(st.sampled_from([*TABLE.split("\t"), "SPEAKER", "-->", "\0", ":", "\n", " ", "\t"])),
)
def test_any_text_gives_turns_or_a_clear_error(tmp_path_factory, suffix, parts):
    (path := tmp_path_factory.getbasetemp() / f"transcript{suffix}").write_text("".join(parts))
    try:
        assert all(turn.start >= 0 and turn.speaker for turn in read_turns(path))
    except FedmddError as error:
        assert path.name in str(error)


def test_names_give_roles():
    names = ("participant", "ellie", "speaker_00", "dr. pat", "proband", "particpant", "interviewee")
    assert [classify_speaker(name, ["Proband"]) for name in names] == [1, -1, 0, 0, 1, 1, 1]
