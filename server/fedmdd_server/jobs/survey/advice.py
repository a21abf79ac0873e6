"""Survey advice: the data loss and biases that a study would have in this federation, with remedies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.evaluation.survey import Advice, SignalAvailability
from fedmdd_common.formatting import format_name_list
from fedmdd_common.protocol.roster import Roster
from fedmdd_common.reports.cohort_tables import EXCLUSION_REASONS, format_cell_count
from fedmdd_common.signals import SIGNALS

_DATA_CHECK_HINT = "`fedmdd data check` at each site names them."
_ATTRITION_REMEDIES = {
    "unlabelled": f"Fill in their labels, or give the study the sites' classes. {_DATA_CHECK_HINT}",
    "unrecorded": f"List their recordings, or add their signal to the study. {_DATA_CHECK_HINT}",
    "unreadable": f"Export the files again. {_DATA_CHECK_HINT}",
    "lacking": "Name fewer electrodes in the study, or none to get those in common.",
    "unsound": f"Check the recordings. {_DATA_CHECK_HINT}",
    "copied": f"Correct the table. {_DATA_CHECK_HINT}",
    "elsewhere": "Nothing is needed: each counts once, at the site whose name comes first.",
    "waiting": "New subjects join three at a time. `fedmdd node status` at each site names those held back.",
    "other signals": "Invite more sites that have their signal.",
}
_CONFOUND_REMEDIES = {
    "within sites": "A model may learn that instead of the class. `fedmdd data check` at each site gives "
    "the details. Match the classes on it, and compare with the baselines of `fedmdd run evaluate`.",
    "between sites": "Training and the headline score are site-stratified. Do not quote a pooled score.",
}


def build_survey_advice(
    cohort: CohortDescription, availability: Sequence[SignalAvailability], roster: Roster
) -> list[Advice]:
    """Return findings with remedies on signal `availability`, subject attrition, equipment and confounds."""
    findings = [
        *_iter_signal_findings(availability, roster),
        *_iter_attrition_findings(cohort),
        *_iter_equipment_findings(cohort, roster),
    ]
    findings += [
        (
            f"Confound of {confound.name}, {confound.where}: {confound.finding}",
            _CONFOUND_REMEDIES[confound.where],
        )
        for confound in cohort.confounds
    ]
    return [Advice(finding=finding, remedy=remedy) for finding, remedy in findings]


def _iter_signal_findings(
    availability: Sequence[SignalAvailability], roster: Roster
) -> Iterator[tuple[str, str]]:
    """Yield (finding, remedy) for sites that cannot train, unusable signals and missing electrodes."""
    min_sites = roster.proposal.study.privacy.min_sites
    if empty_sites := [name for name in roster.sites if not roster.adverts[name].holds]:
        yield (
            f"Too few subjects can take part at {format_name_list(empty_sites, 10)}.",
            "`fedmdd data check --study` there says why.",
        )
    if single_class_sites := [
        name for name in roster.sites if roster.adverts[name].holds and not roster.adverts[name].trains
    ]:
        yield (
            f"The training subjects are of one class at {format_name_list(single_class_sites, 10)}, "
            "so nothing is learnt there.",
            "Add patients or controls there, recorded with the same equipment.",
        )
    for entry in availability:
        title = SIGNALS[entry.signal].title
        if not entry.used:
            yield (
                f"The study cannot use the {title}: {len(entry.trained_by)} sites can train on it, "
                f"and an aggregation needs {min_sites}.",
                "Fix the problems in the other findings, or invite more sites.",
            )
        electrode_groups = defaultdict(list)  # by (number of sites that lack it, whether the study uses it)
        for electrode, site_count in entry.lacking.items():
            electrode_groups[site_count, electrode.casefold() in map(str.casefold, entry.inputs)].append(
                electrode
            )
        for (site_count, is_used), electrodes in electrode_groups.items():
            noun = "electrodes" if len(electrodes) > 1 else "electrode"
            finding = f"{site_count} of the sites lack the {title} {noun} {', '.join(electrodes)}"
            if is_used:
                yield (
                    f"{finding}, which the study names.",
                    "A few missing electrodes are interpolated, and a subject who lacks more is excluded. "
                    "Name fewer, or none to get those in common.",
                )
            else:
                yield (
                    f"{finding}, so the study omits {'them' if len(electrodes) > 1 else 'it'}.",
                    "A site that has one under another name can say so in data-settings.toml.",
                )


def _iter_attrition_findings(cohort: CohortDescription) -> Iterator[tuple[str, str]]:
    """Yield (finding, remedy) for unusable recordings and for each reason that subjects are excluded."""
    flow = cohort.flow
    if flow.unusable_recordings != 0:
        yield (
            f"Of {flow.recordings} recordings, {format_cell_count(flow.unusable_recordings)} are unusable.",
            _DATA_CHECK_HINT,
        )
    for reason, subject_count in (flow.unusable | flow.absent).items():
        duplicate_notice = " They share a recording with another site." if reason == "elsewhere" else ""
        yield (
            f"Subjects left out, {format_cell_count(subject_count)}: "
            f"{EXCLUSION_REASONS[reason]}.{duplicate_notice}",
            _ATTRITION_REMEDIES[reason],
        )


def _iter_equipment_findings(cohort: CohortDescription, roster: Roster) -> Iterator[tuple[str, str]]:
    """Yield (finding, remedy) for each recording setting that differs between the sites."""
    for equipment in cohort.equipment:
        signal = SIGNALS[equipment.signal]
        if len(equipment.sites) > 1:
            values_text = ", ".join(
                f"{value} at {site_count}" for value, site_count in equipment.sites.items()
            )
            is_invariant = equipment.key in signal.get_invariant_setup_keys(
                roster.proposal.study.get_signal_settings(equipment.signal)
            )
            yield (
                f"The sites differ in their {signal.title} {equipment.key}: {values_text}.",
                "Nothing is needed: the study's features do not depend on it."
                if is_invariant
                else "It does not inflate site-stratified scores. To see whether a model generalises, run "
                "`fedmdd run evaluate --scheme site --no-test`, which needs share_site_figures in the "
                "hospitals' policies.",
            )
