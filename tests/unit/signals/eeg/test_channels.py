"""Mapping of channel names to electrodes, and detection of the reference."""

import mne
import numpy as np
import pytest

from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.readers.channels import select_channels
from support import recordings


def select_channel_names(names, requested_electrodes, channel_mapping=None):
    """Return, for each requested electrode, the names of the channels that supply it."""
    selection = select_channels(names, requested_electrodes, channel_mapping or {})
    return [
        [names[selection.picks[pick_index]] for pick_index in pick_indices]
        for pick_indices in selection.pick_indices_by_electrode
    ]


@pytest.mark.parametrize(
    "name",
    ["EEG Fp1-LE", "FP1", "Fp1-Ref", "EEG FP1-REF", "Fp1.", "fp1:A2", "EEG_Fp1", "Fp1-AVG", "Fp1 (A1A2)"],
)
def test_select_channels_accepts_device_name_variants(name):
    assert select_channel_names(["ECG", "Fp10", name], ["Fp1"]) == [[name]]


@pytest.mark.parametrize("name", ["Fp1-F7", "EEG FP1-F3", "F7-Fp1", "Fp1 - Fp2", "Fp1_F3", "EEG Fp1-Cz"])
def test_select_channels_rejects_bipolar_derivation(name):
    with pytest.raises(FedmddError, match="bipolar"):
        select_channel_names([name], ["Fp1"])


def test_select_channels_equates_legacy_and_modern_temporal_names():
    assert select_channel_names(["T3", "P8"], ["T6", "T7"]) == [["P8"], ["T3"]]


def test_select_channels_averages_fp1_and_fp2_only_when_fpz_is_absent():
    assert select_channel_names(["Fp2", "Fp1"], ["Fpz"]) == [["Fp1", "Fp2"]]
    assert select_channel_names(["Fp2", "Fp1", "FPZ"], ["Fpz"]) == [["FPZ"]]


def test_select_channels_uses_mapping_for_unknown_and_ambiguous_names():
    assert select_channel_names(["EEG 001"], ["Fp1"], {"eeg 001": "Fp1"}) == [["EEG 001"]]
    assert select_channel_names(["Fp1-A1", "Fp1-A2"], ["Fp1"], {"Fp1-A2": "Fp1"}) == [["Fp1-A2"]]
    with pytest.raises(FedmddError, match="2 channels for Fp1"):
        select_channel_names(["Fp1-A1", "Fp1-A2"], ["Fp1"])


@pytest.mark.parametrize(
    "names", [[f"E{number}" for number in range(1, 65)], [f"E{number}" for number in range(1, 201)]]
)
def test_select_channels_rejects_unknown_egi_net_sizes(names):
    with pytest.raises(FedmddError, match="lacks the channel Fp1"):
        select_channel_names(names, ["Fp1"])


@pytest.mark.parametrize("channel_count", [128, 256])
def test_select_channels_maps_egi_numbers_to_nearby_standard_positions(channel_count):
    def get_unit_positions(name):
        montage = mne.channels.make_standard_montage(name)
        info = mne.create_info(montage.ch_names, 250, "eeg").set_montage(montage)
        positions = {channel["ch_name"]: channel["loc"][:3] - [0, 0, 0.04] for channel in info["chs"]}
        return {name: position / np.linalg.norm(position) for name, position in positions.items()}

    net_positions = get_unit_positions(f"GSN-HydroCel-{channel_count}")
    standard_positions = get_unit_positions("colin27_1020")
    requested_electrodes = "Fp1 Fpz Fp2 F7 F3 Fz F4 F8 T7 C3 C4 T8 P7 P3 Pz P4 P8 O1 Oz O2".split()  # noqa: SIM905
    for electrode, (egi_name,) in zip(
        requested_electrodes, select_channel_names(list(net_positions), requested_electrodes), strict=True
    ):
        # Neighbours in the 10-20 system lie about 40 degrees apart.
        assert np.degrees(np.arccos(standard_positions[electrode] @ net_positions[egi_name])) < 24, electrode


def test_select_channels_allows_only_reference_to_be_absent_by_default():
    names = ["F3-Cz", "F4-Cz", "O1-Cz"]
    assert select_channel_names(names, ["F3", "Cz"]) == [["F3-Cz"], []]
    for requested_electrodes in (["F3", "Pz"], ["F3", "Cz", "Pz"], ["Cz"]):
        with pytest.raises(FedmddError, match="lacks the channel"):
            select_channel_names(names, requested_electrodes)


@pytest.mark.parametrize("name_template", ["EEG {}-G2", "{}-GND", "POL {}-Ref", "{}-CPz", "{}:Nose"])
def test_select_channels_accepts_shared_reference_despite_non_eeg_channels(name_template):
    names = [
        name_template.format("Fp1"),
        name_template.format("Fp2"),
        "ECG",
        "EOG L",
        "EOG R",
        "SpO2",
        "Photic",
    ]
    assert select_channel_names(names, ["Fp2"]) == [[names[1]]]


def test_select_channels_rejects_socket_names_without_mapping():
    names = [f"{bank}{number}" for bank in "ABCD" for number in range(1, 33)]
    with pytest.raises(FedmddError, match="numbered sockets"):
        select_channel_names(names, ["C3"])
    assert select_channel_names(names, ["C3"], {"D19": "C3"}) == [["D19"]]


@pytest.mark.parametrize(
    ("description", "expected_reference"),
    [
        ("placed on Cz", "CZ"),
        ("FCz", "FCZ"),
        ("averef", "AVG"),
        ("common average", "AVG"),
        ("linked ears", "LE"),
        ("A1 A2", "LE"),
        ("near Cz", "CZ"),
        ("common", "unnamed"),
        ("n/a", "unnamed"),
    ],
)
def test_select_channels_parses_stated_reference(description, expected_reference):
    assert (
        select_channels(["Fp1", "Fp2"], ["Fp1"], {}, stated_reference=description).reference
        == expected_reference
    )


def test_read_eeg_reports_reference_of_brainvision_fif_and_eeglab(tmp_path):
    header_path = recordings.write_brainvision(tmp_path / "a.vhdr", recordings.generate_eeg())
    header_path.write_bytes(header_path.read_bytes().replace(b",,1,", b",Cz,1,"))
    raw = (
        recordings.create_mne_raw(recordings.generate_eeg() * [[1], [2], [-3]])
        .set_eeg_reference(projection=True, verbose="error")
        .apply_proj(verbose="error")
    )
    raw.save(tmp_path / "a_raw.fif", verbose="error")
    paths = (
        header_path,
        tmp_path / "a_raw.fif",
        recordings.write_eeglab(tmp_path / "b.set", recordings.generate_eeg(), ref="A2"),
    )
    assert [recordings.check_single_recording(path)[0].setup["eeg"]["reference"] for path in paths] == [
        "CZ",
        "AVG",
        "A2",
    ]
