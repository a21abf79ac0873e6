"""Reading and writing of subject tables, and the mapping of their labels to classes."""

import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_common import limits
from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.errors import FedmddError
from fedmdd_common.subjects import Cohort, Subject
from fedmdd_common.tasks.labels import assign_classes
from support.recordings import generate_eeg, write_brainvision, write_eeglab


def read_table_cohort(directory, text, *, name="subjects.csv", encoding="utf-8"):
    """Write `text` as the table `name` in `directory`, and return its cohort."""
    (directory / name).write_bytes(text.encode(encoding))
    return read_cohort(directory)


def create_labelled_cohort(directory, labels):
    """Return a cohort with one subject for each of `labels`, from a table written in `directory`."""
    return read_table_cohort(
        directory,
        "subject,label,eeg\n"
        + "".join(f"s{index},{label},{index}.edf\n" for index, label in enumerate(labels)),
    )


def get_class_names(cohort, **study_settings):
    """Return the class name of each labelled subject, under a study with `study_settings`."""
    study = complete_study(Study(**study_settings), cohort)
    return [study.classes[index] for index in assign_classes(cohort.subjects, study, []).values()]


def join_problems(cohort):
    return " | ".join(map(str, cohort.problems))


@pytest.mark.parametrize(
    "text",
    [
        "subject,label,eeg,age\n007,MDD,eeg/a.edf,41.5\n008,HC,eeg/b.edf,\n",
        "sep=;\r\nSubject ID;LABEL;EEG;Age (years)\r\n"
        "007;Depressed;eeg\\a.edf;41,5\r\n008;control;.\\EEG\\B.EDF;n/a\r\n",
        "Subject list, 2024,,\n\n subject , label , eeg , age\n\n"
        '007, 1 , "eeg/a.edf","41,5"\n,,,\n008,0.0,eeg/b.edf',
        "\ufeffage\teeg\tgroup\tid\r41.5\teeg/a.edf\tmdd\t007\r\teeg/b.edf\tHealthy Control\t008\r",
        'subject,label,eeg,age\n"=""007""",MDD,eeg/a.edf,41.5\nsubject,label,eeg,age\n\'008,hc,eeg/b.edf\n',
    ],
)
def test_read_cohort_accepts_common_csv_dialects(tmp_path, text):
    (tmp_path / "eeg").mkdir()
    for name in "ab":
        (tmp_path / "eeg" / f"{name}.edf").touch()
    assert read_table_cohort(tmp_path, text).subjects == (
        Subject("007", "MDD", {"eeg": (tmp_path / "eeg/a.edf",)}, age=41.5),
        Subject("008", "HC", {"eeg": (tmp_path / "eeg/b.edf",)}),
    )


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        *((encoding, ["Mië Sévä-Ruçnôrô"]) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("cp1252", ["Müller", "José"]),
        ("cp1252", ["Peña"]),
        ("gbk", ["王芳"]),
        ("gbk", ["张伟", "王芳"]),
    ],
)
def test_read_cohort_detects_the_table_encoding(tmp_path, encoding, names):
    text = "subject,label,eeg\n" + "".join(f"{name},HC,{name}.edf\n" for name in names)
    assert {subject.id for subject in read_table_cohort(tmp_path, text, encoding=encoding).subjects} == set(
        names
    )


def test_read_cohort_uses_the_configured_encoding(tmp_path):
    (tmp_path / "data-settings.toml").write_text('encoding = "cp1251"')
    assert read_table_cohort(tmp_path, "subject,label\nЖилин,HC", encoding="cp1251").subjects[0].id == "Жилин"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_load_study_accepts_windows_encodings_and_line_endings(tmp_path, encoding):
    (tmp_path / "s.toml").write_bytes(
        'name = "Étude à Zürich"\r\n[federation]\r\nrounds = 7\r\n'.encode(encoding)
    )
    study = load_study(tmp_path / "s.toml")
    assert (study.name, study.federation.rounds) == ("Étude à Zürich", 7)


def test_read_cohort_matches_ids_and_paths_without_leading_zeros(tmp_path):
    (tmp_path / "0024").mkdir()
    (tmp_path / "0024" / "01.wav").touch()
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet()
    for row in (
        ["Our cohort"],
        [],
        ["Subject", "Label", "Audio", "PHQ-9"],
        [24, True, 24, 12.0],
        ["0024", 1],
    ):
        sheet.append(row)
    workbook.save(tmp_path / "Subjects.XLSX")
    cohort = read_cohort(tmp_path)
    assert cohort.subjects == (
        Subject("24", "MDD", {"speech": (tmp_path / "0024/01.wav",)}, scores={"phq9": 12}),
    )
    assert "also written 0024" in join_problems(cohort)


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        ("a,HC,1.edf\na,MDD,2.edf", "conflicting labels (HC, MDD)"),
        (",HC,1.edf", "row 3 has no subject"),
        ("2.01E+06,HC,1.edf", "rounded the id"),
        ("a,HC,1.edf,41,5", "row 3 has more cells"),
    ],
)
def test_read_cohort_skips_only_the_subject_of_an_invalid_row(tmp_path, rows, expected_text):
    cohort = read_table_cohort(tmp_path, f"subject,label,eeg,age\nz,HC,z.edf\n{rows}")
    assert [subject.id for subject in cohort.subjects] == ["z"]
    assert expected_text in join_problems(cohort)


def test_read_cohort_ignores_an_out_of_range_score(tmp_path):
    cohort = read_table_cohort(tmp_path, "subject,phq9,eeg\na,99,a.edf")
    assert not cohort.subjects[0].scores
    assert "row 2: phq9 is '99'" in join_problems(cohort)


@pytest.mark.parametrize(
    ("name", "text", "expected_text"),
    [
        ("subjects.csv", "", "empty"),
        ("subjects.csv", "a,HC,a.edf\n", "no header row"),
        ("subjects.csv", "subject,label,label\na,HC,MDD", "two columns named label"),
        ("subjects.csv", 'subject,label\n"a,HC\nb,MDD', "quote"),
        ("subjects.csv", "subject,label\n" + "a,HC\n" * 11, "more rows than the limit"),
        ("subjects.xlsx", "subject,label\na,HC", "not a readable xlsx"),
    ],
)
def test_read_cohort_rejects_a_malformed_table(tmp_path, monkeypatch, name, text, expected_text):
    monkeypatch.setattr(limits, "MAX_TABLE_ROWS", 10)
    with pytest.raises(FedmddError, match=f"{name}.*{expected_text}"):
        read_table_cohort(tmp_path, text, name=name)


@given(st.binary(max_size=60) | st.text('ab01,;"\n\r\t\0\\./ ²').map(str.encode))
def test_read_cohort_raises_only_fedmdd_error_on_arbitrary_bytes(tmp_path_factory, body):
    (directory := tmp_path_factory.getbasetemp() / "fuzz").mkdir(exist_ok=True)
    (directory / "subjects.csv").write_bytes(b"subject,label,age,site\n" + body)
    try:
        assert all(subject.id for subject in read_cohort(directory).subjects)
    except FedmddError as error:
        assert "subjects.csv" in str(error)


def test_read_cohort_reports_unlisted_recordings_but_not_system_files(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/1.wav", "a/._1.wav", "a/.DS_Store", "forgotten.edf", "._forgotten.edf"):
        (tmp_path / name).touch()
    (tmp_path / "README.txt").write_text("Recorded in the spring.")
    cohort = read_table_cohort(tmp_path, "subject,label,audio\na,HC,a")
    assert cohort.subjects[0].recordings == {"speech": (tmp_path / "a/1.wav",)}
    assert [problem.path for problem in cohort.problems] == [str(tmp_path / "forgotten.edf")]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["depressed", "Control"], ("HC", "MDD")),
        (["patient", "normal"], ("HC", "MDD")),
        (["MDD.", "\uff28\uff23"], ("HC", "MDD")),
        (["PD", "pd", "healthy"], ("HC", "PD")),
        (["AD", "hc"], ("HC", "AD")),
        (["male", "Female"], ("Female", "male")),
        (["1", "2"], ("1", "2")),
    ],
)
def test_complete_study_infers_classes_with_controls_first(tmp_path, labels, expected):
    assert complete_study(Study(), create_labelled_cohort(tmp_path, labels)).classes == expected


def test_read_cohort_merges_spellings_of_a_site_name(tmp_path):
    table = "subject,label,eeg,site\na,HC,a,North\nb,HC,b,NORTH\nc,HC,c,north.\nd,HC,d,South"
    assert [subject.site for subject in read_table_cohort(tmp_path, table).subjects] == ["North"] * 3 + [
        "South"
    ]


def test_complete_study_infers_no_class_from_a_totals_row(tmp_path):
    cohort = read_table_cohort(tmp_path, "subject,label,eeg\na,HC,a.edf\nb,MDD,b.edf\nTotal,2 subjects,")
    assert get_class_names(cohort) == ["HC", "MDD"]


def test_assign_classes_maps_a_label_regardless_of_other_classes_at_the_site(tmp_path):
    study = Study(classes=("Depressed", "Control"))
    for labels, expected in [(["1"], [0]), (["hc"], [1]), (["0", "MDD", "PD"], [1, 0]), (["1", "2"], [])]:
        assert (
            list(assign_classes(create_labelled_cohort(tmp_path, labels).subjects, study, []).values())
            == expected
        )


@pytest.mark.parametrize("outlier_label", ["2", "9", "99", "bipolar"])
def test_assign_classes_is_unaffected_by_one_outlier_label(tmp_path, outlier_label):
    subjects = create_labelled_cohort(tmp_path, ["0", "1", "0", "1", outlier_label]).subjects
    assert list(assign_classes(subjects, Study(classes=("HC", "MDD")), []).values()) == [0, 1, 0, 1]


def test_read_cohort_applies_configured_label_codes(tmp_path):
    (tmp_path / "data-settings.toml").write_text('[labels]\n1 = "control"\n2 = "MDD"')
    assert get_class_names(create_labelled_cohort(tmp_path, ["1", "2"])) == ["HC", "MDD"]


def test_assign_classes_derives_labels_and_severities_from_scores(tmp_path):
    cohort = read_table_cohort(
        tmp_path, "subject,phq9,bdi,eeg\na,9,10,x\nb,10,11,x\nc,,16,x\nd,,17,x\ne,27,63,x"
    )
    assert get_class_names(cohort) == ["HC", "MDD", "HC", "MDD", "MDD"]
    assert get_class_names(cohort, target="phq9") == ["mild", "moderate", "severe"]
    assert get_class_names(cohort, target="bdi", bdi_bands="kwho-cnn") == [
        "normal",
        "mild",
        "mild",
        "borderline",
        "severe",
    ]


@pytest.mark.parametrize(
    ("labels", "study_settings", "expected_text"),
    [
        (["HC", "control"], {}, "single class, HC"),
        (["PD"], {}, "single class, PD"),
        (["", ""], {}, "has no label"),
        (["a", "b"], {"classes": ("HC", "MDD")}, "'a', which is not among"),
        (["HC", "MDD"], {"signals": ("speech",)}, "no speech recordings"),
        (["HC", "MDD"], {"target": "bdi"}, "no bdi score"),
        ([f"x{index}" for index in range(21)], {}, "21 different labels"),
    ],
)
def test_complete_study_explains_why_a_cohort_is_untrainable(tmp_path, labels, study_settings, expected_text):
    with pytest.raises(FedmddError, match=expected_text):
        complete_study(Study(**study_settings), create_labelled_cohort(tmp_path, labels))


NAMES = st.text("ab=+-@',;\"é张 \n1", min_size=1, max_size=6).map(lambda text: f"{text.strip()}x")


@given(NAMES, NAMES, st.sampled_from(["HC", "PD", "1", None]), st.none() | st.floats(1, 100))
def test_write_cohort_round_trips_and_writes_no_formula(tmp_path_factory, name, site, label, age):
    source = tmp_path_factory.getbasetemp() / "source"
    subject = Subject(name, label, {"eeg": (source / "1.edf", source / "2.edf")}, site=site, age=age, sex="F")
    directory = tmp_path_factory.mktemp("written")
    write_cohort([subject], directory, source=Cohort(source, ()), copy=False)
    assert read_cohort(directory).subjects == (subject,)
    rows = csv.reader(io.StringIO((directory / "subjects.csv").read_text("utf-8-sig")))
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]


def test_write_cohort_copies_all_files_and_overwrites_nothing(tmp_path):
    data_directory = tmp_path / "data"
    for seed in (1, 2):
        (data_directory / str(seed)).mkdir(parents=True)
        write_brainvision(data_directory / str(seed) / "rest.vhdr", generate_eeg(seed))
    write_eeglab(data_directory / "b.set", generate_eeg())
    (data_directory / "SYNTHETIC.txt").write_text("Synthetic data.")
    (data_directory / "data-settings.toml").write_text('[channels]\nX = "Fp1"\n[labels]\nA = "HC"')
    source = read_table_cohort(data_directory, "subject,label,eeg\n../a,A,1\n../a,A,2\nb,MDD,b.set")
    write_cohort(source.subjects, tmp_path / "out", source=source, copy=True)
    copied_cohort = read_cohort(tmp_path / "out")
    assert (
        copied_cohort.synthetic
        and copied_cohort.settings.channels == {"X": "Fp1"}
        and not copied_cohort.problems
    )
    for source_subject, copied_subject in zip(source.subjects, copied_cohort.subjects, strict=True):
        assert (source_subject.id, source_subject.label) == (copied_subject.id, copied_subject.label)
        for source_path, copied_path in zip(
            source_subject.recordings["eeg"], copied_subject.recordings["eeg"], strict=True
        ):
            assert copied_path.is_relative_to(tmp_path / "out")
            assert all(
                copied_path.with_name(file.name).read_bytes() == file.read_bytes()
                for file in source_path.parent.glob(f"{source_path.stem}.*")
            )
    for directory, expected_text in [
        (tmp_path / "out", "already exists"),
        (data_directory / "new", "never written to"),
    ]:
        with pytest.raises(FedmddError, match=expected_text):
            write_cohort(source.subjects, directory, source=source, copy=True)
