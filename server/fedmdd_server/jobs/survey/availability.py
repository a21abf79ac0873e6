"""Signal availability in a survey: which sites have each signal of the study, and which can train on it."""

from collections.abc import Mapping

from fedmdd_common.evaluation.survey import SignalAvailability
from fedmdd_common.protocol.roster import Roster
from fedmdd_common.signals import SIGNALS


def compute_signal_availability(
    roster: Roster, input_site_counts: Mapping[str, Mapping[str, int]]
) -> list[SignalAvailability]:
    """Return the availability of each signal that a site of `roster` has or that the study names.

    `input_site_counts[signal][electrode]` is the number of sites that have the electrode. The key "" gives
    the number of sites that have any recording of the signal.
    """
    study, availability = roster.proposal.study, []
    for signal in study.requested_signals:
        site_counts, inventory = input_site_counts.get(signal, {"": 0}), SIGNALS[signal].inventory
        available_inputs = (
            inventory.select_inputs([name for name, site_count in site_counts.items() if name and site_count])
            if inventory
            else ()
        )
        relevant_inputs = {
            name.casefold() for name in (*available_inputs, *study.get_inventory_items(signal))
        }
        sites_with_signal = [site for site in roster.sites if signal in roster.adverts[site].holds]
        if sites_with_signal or site_counts[""] or signal in study.signals:
            availability.append(
                SignalAvailability(
                    signal=signal,
                    used=signal in roster.trainable_signals,
                    held_by=sites_with_signal,
                    trained_by=[site for site in roster.sites if signal in roster.adverts[site].trains],
                    inputs=study.get_inventory_items(signal),
                    lacking={
                        name: site_counts[""] - site_count
                        for name, site_count in site_counts.items()
                        if name.casefold() in relevant_inputs and site_count < site_counts[""]
                    },
                )
            )
    return availability
