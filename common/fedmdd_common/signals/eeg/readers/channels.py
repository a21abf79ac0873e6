"""Mapping of device-specific channel names to standard electrodes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.errors import FedmddError, MissingInputsError

_REFERENCE_NAMES = {"ref", "le", "re", "ar", "av", "avg", "car", "cle", "org", "lm"}
_REFERENCE_NAMES |= {"a1", "a2", "a12", "a1a2", "aa", "m1", "m2", "m1m2"}
_ELECTRODE_PATTERN = re.compile(r"(fp|af|f|ft|fc|t|c|tp|cp|p|po|o|i|e)(z|\d+)h?")
_MIN_SOCKET_BANK_SIZE = 16  # no row of the 10-10 system has this many electrodes
_LEGACY_NAMES = {"t3": "t7", "t4": "t8", "t5": "p7", "t6": "p8"}
# EGI's 128-channel HydroCel net. On its other nets, the same numbers have other scalp positions.
_EGI_128 = {
    "e22": "fp1", "e15": "fpz", "e9": "fp2", "e33": "f7", "e24": "f3", "e11": "fz", "e124": "f4",
    "e122": "f8", "e45": "t7", "e36": "c3", "e104": "c4", "e108": "t8", "e58": "p7", "e52": "p3",
    "e62": "pz", "e92": "p4", "e96": "p8", "e70": "o1", "e75": "oz", "e83": "o2",
}  # fmt: skip
_EGI_256 = {
    "e37": "fp1", "e26": "fpz", "e18": "fp2", "e47": "f7", "e36": "f3", "e21": "fz", "e224": "f4",
    "e2": "f8", "e69": "t7", "e59": "c3", "e183": "c4", "e202": "t8", "e96": "p7", "e87": "p3",
    "e101": "pz", "e153": "p4", "e170": "p8", "e116": "o1", "e126": "oz", "e150": "o2",
}  # fmt: skip
_EGI_NETS = {128: _EGI_128, 129: _EGI_128, 256: _EGI_256, 257: _EGI_256}


@dataclass(frozen=True)
class ChannelSelection:
    """The channels of a file that supply the requested electrodes, and their reference."""

    picks: list[int]  # ascending indices of the file's channels to read
    # For each requested electrode, the indices into `picks` to average. Empty if the electrode is absent.
    pick_indices_by_electrode: list[list[int]]
    reference: str  # in upper case, or "unnamed"
    has_mixed_references: bool = False  # as when each side is referenced to its own ear


def normalize_electrode_name(electrode: str) -> str:
    """Return `electrode` in lower case, with the legacy names T3, T4, T5 and T6 as t7, t8, p7 and p8."""
    return _LEGACY_NAMES.get(electrode.lower(), electrode.lower())


def parse_channel_name(name: str) -> tuple[str, str]:
    """Return the lower-case (electrode, reference) of a channel `name`: "EEG Fp1-LE" gives ("fp1", "le").

    The reference is "" if the name has none.
    """
    text = re.sub(r"^(eeg[\s_:.-]*|(pol|raw)[\s_:.-]+)(?=[a-z])", "", name.strip().lower())
    electrode, *suffix_tokens = re.findall(r"[^\W_]+", text) or [""]
    return normalize_electrode_name(electrode), "".join(token for token in suffix_tokens if token != "eeg")


def parse_reference(description: str) -> str:
    """Return the reference in a free-text `description` in channel-name form, such as "LE", "AVG" or "CZ".

    Return "" if none is recognised.
    """
    text = description.lower()
    electrodes = sorted(
        {
            token
            for token in re.findall(r"[a-z]+\d*", text)
            if _ELECTRODE_PATTERN.fullmatch(token) or token in _REFERENCE_NAMES
        }
        - {"ref"}
    )
    if re.search(r"\bear|mastoid|[am]1.*[am]2", text) and not re.search("left|right", text):
        return "LE"
    if re.search(r"\bav(g|e|erage|eref)?\b|\bcar\b", text):
        return "AVG"
    return "/".join(electrodes).upper()


def select_channels(
    names: Sequence[str],
    requested_electrodes: Sequence[str],
    channel_mapping: Mapping[str, str],
    *,
    max_absent_count: int = 0,
    stated_reference: str = "",
) -> ChannelSelection:
    """Return the channels among `names` that supply `requested_electrodes`, and their reference.

    `channel_mapping` maps channel names to electrodes, and overrides name parsing. The reference comes from
    the names, or else from the free text `stated_reference`. Up to `max_absent_count` electrodes may be
    absent; when that is 0, the reference electrode still may be. Raise MissingInputsError if more are absent,
    and FedmddError if several channels match one electrode.
    """
    electrode_by_name = {name.strip().casefold(): electrode for name, electrode in channel_mapping.items()}
    derivations = [parse_channel_name(electrode_by_name.get(name.strip().casefold(), name)) for name in names]
    socket_names = _find_socket_names([parse_channel_name(name)[0] for name in names])
    derivations = [
        ("", "socket")
        if derivation[0] in socket_names and name.strip().casefold() not in electrode_by_name
        else derivation
        for name, derivation in zip(names, derivations, strict=True)
    ]
    # A channel referenced to another electrode is bipolar, unless most scalp channels share that reference.
    reference_counts = Counter(
        reference_name
        for electrode, reference_name in set(derivations)
        if _ELECTRODE_PATTERN.fullmatch(electrode)
    )
    accepted_references = (
        _REFERENCE_NAMES
        | {""}
        | {name for name, count in reference_counts.items() if count > max(1, reference_counts.total() / 2)}
    )
    referential = [derivation if derivation[1] in accepted_references else None for derivation in derivations]
    egi_numbers = [
        int(derivation[0][1:])
        for derivation in referential
        if derivation and re.fullmatch(r"e[0-9]+", derivation[0])
    ]
    egi_layout = _EGI_NETS.get(max(egi_numbers), {}) if len(egi_numbers) >= 128 else {}

    def find_channel_indices(name: str) -> list[int]:
        """Return the index of the channel that records electrode `name` as a list, empty if absent.

        For an absent Fpz, return the indices of Fp1 and Fp2, which are averaged. Raise FedmddError if several
        channels match.
        """
        electrode = normalize_electrode_name(name)
        indices = [
            index for index, derivation in enumerate(referential) if derivation and derivation[0] == electrode
        ]
        indices = [
            index for index in indices if names[index].strip().casefold() in electrode_by_name
        ] or indices
        indices = indices or [
            index
            for index, derivation in enumerate(referential)
            if derivation and egi_layout.get(derivation[0]) == electrode
        ]
        if len(indices) > 1:
            raise FedmddError(
                f"has {len(indices)} channels for {name} ({', '.join(names[index] for index in indices)}). "
                f"Export one, or name the one to use under [channels] in {SETTINGS_FILE}."
            )
        if (
            not indices
            and electrode == "fpz"
            and len(pair := find_channel_indices("Fp1") + find_channel_indices("Fp2")) == 2
        ):
            return pair
        return indices

    indices_by_electrode = [find_channel_indices(name) for name in requested_electrodes]
    picked_indices = sorted({index for indices in indices_by_electrode for index in indices})
    references = sorted({derivation[1] for index in picked_indices if (derivation := referential[index])})
    reference = "/".join(references).upper() or "unnamed"
    reference = (
        parse_reference(stated_reference) or reference if reference in ("unnamed", "REF") else reference
    )
    missing = [
        name for name, indices in zip(requested_electrodes, indices_by_electrode, strict=True) if not indices
    ]
    if len(missing) > max(
        max_absent_count, normalize_electrode_name(reference) in map(normalize_electrode_name, missing)
    ):
        if socket_names:
            raise MissingInputsError(
                f"lacks the channel {', '.join(missing)}. Its names, such as {min(socket_names).upper()}, "
                "are numbered sockets, not scalp positions. "
                f"Give each electrode's socket under [channels] in {SETTINGS_FILE}."
            )
        bipolar_names = [name for name, derivation in zip(names, referential, strict=True) if not derivation]
        raise MissingInputsError(_format_missing_channels_error(missing, names, bipolar_names))
    return ChannelSelection(
        picked_indices,
        [[picked_indices.index(index) for index in indices] for indices in indices_by_electrode],
        reference,
        len({*references} - {"", "ref"}) > 1
        or bool(re.search("ipsilat|contralat", stated_reference.lower())),
    )


def _find_socket_names(names: Sequence[str]) -> set[str]:
    """Return the `names` that resemble electrodes but are numbered amplifier sockets.

    Among BioSemi's A1 to H32, for example, C3 and F4 are not scalp positions. EGI's single bank E is exempt,
    because its layout is known.
    """
    numbered_names = {name for name in names if re.fullmatch(r"[a-z]\d+", name)}
    banks = {
        letter
        for letter, count in Counter(name[0] for name in numbered_names).items()
        if count >= _MIN_SOCKET_BANK_SIZE
    }
    return (
        set()
        if banks == {"e"}
        else {name for name in numbered_names if name[0] in banks and _ELECTRODE_PATTERN.fullmatch(name)}
    )


def _format_missing_channels_error(
    missing: list[str], names: Sequence[str], bipolar_names: Sequence[str]
) -> str:
    available_names = ", ".join(names[:24]) + (f" and {len(names) - 24} more" if len(names) > 24 else "")
    missing_lowercase = {name.lower() for name in missing}
    bipolar_names = [
        name for name in bipolar_names if missing_lowercase & set(re.split(r"[\W_]+", name.lower()))
    ]
    remedy = (
        f"{bipolar_names[0]} reads as a bipolar derivation, not an electrode: export a referential montage."
        if bipolar_names
        else f"If one of them is that electrode, map it under [channels] in {SETTINGS_FILE}. "
        "A study can name others as eeg.channels."
    )
    return f"lacks the channel {', '.join(missing)}. It has {available_names}. {remedy}"
