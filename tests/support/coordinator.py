"""A scripted coordinator that sends a test's messages to the in-process sites of a `Consortium`."""

import os
from typing import Self

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.job import JobSettings
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.protocol.messages import Request
from fedmdd_common.protocol.roster import JoinResponse, Roster, RunConfig
from fedmdd_server.store.plans import get_plan
from fedmdd_server.transport.exchange import Exchange
from support.consortium import STUDY, Consortium


class ScriptedCoordinator:
    """The server side of one run of `study`, which a test drives one protocol step at a time."""

    def __init__(self, consortium: Consortium, study=STUDY, run_id="r", sites=None, job="train"):
        self.exchange = Exchange(consortium.server, consortium.build_federation().create_grid())
        all_identities = consortium.server.sites.get_key_fingerprints()
        self.sites = list(sites or all_identities)
        identities = {site: all_identities[site] for site in self.sites}
        self.run_config = RunConfig(
            run=run_id,
            study=study,
            sites=identities,
            nonce=os.urandom(16),
            plan=get_plan(consortium.server.store),
            job=JobSettings(name=job),
        )
        counts = {"subjects": 48, "class_counts": (12,) * len(study.classes), "signal_counts": (24,)}
        self.fitted = FittedStudy(study=study, signals=("eeg",), **counts).copy_with_unit_scale()

    def send_packet(self, step, packet, sites=None):
        """Send `packet` as the protocol step `step`, such as "offer", to `sites`, or to all sites.

        Return, by site name, the reply `Packet`, or the reason string if the site failed.
        """
        responses, packets = {}, dict.fromkeys(sites or self.sites, packet)
        replies = self.exchange.query_sites(
            step, packets, self.exchange.get_online_sites(), 600, responses.__setitem__
        )
        return responses | {site: failure.reason for site, failure in replies.failures.items()}

    def send_offer(self):
        """Send the run's configuration, assert that every site accepts, and return the join responses."""
        responses = self.send_packet("offer", self.run_config.to_packet())
        assert not any(isinstance(response, str) for response in responses.values()), responses
        return {site: JoinResponse.model_validate_json(response.head) for site, response in responses.items()}

    def send_roster(self, join_responses, sites=None):
        """Send the run's roster, built from `join_responses` by site, to `sites`, or to all sites.

        Return, by site name, the reply `Packet`, or the reason string if the site failed.
        """
        return self.send_packet(
            "roster", Roster(proposal=self.run_config, adverts=join_responses).to_packet(), sites
        )

    def complete_handshake(self) -> Self:
        """Send the offer and the roster, assert that every site accepts both, and return self."""
        assert not any(isinstance(response, str) for response in self.send_roster(self.send_offer()).values())
        return self

    def build_request(self, stage, **fields) -> Request:
        """Return this run's request for `stage`, with `fields` overriding the defaults."""
        defaults = {"run": self.run_config.run, "proposal": self.run_config.digest, "fitted": self.fitted}
        return Request(stage=stage, **defaults | fields)

    def request_vectors(self, stage, sites=None, **fields):
        """Request the masked vector of the aggregation stage `stage` from `sites`, or from all sites.

        `fields` override fields of the `Request`. Return, by site name, the reply `Packet`, or the reason
        string if the site failed.
        """
        return self.send_packet("sum", self.build_request(stage, **fields).pack(), sites)

    def decode_aggregate(self, uploads, stage, **fields):
        """Sum the sites' masked reply packets `uploads`, and return (total by field name, fault count).

        `stage` and `fields` must be those of the request. The fault count is the number of sites that
        reported non-finite or out-of-range values. Raises ValueError if the checksum fails, as it does when a
        site is missing.
        """
        request = self.build_request(stage, **fields)
        layout = get_stage(request).get_vector_layout(request)
        encoding = layout.create_encoding(len(self.sites))
        words = [
            sum(site_words)
            for site_words in zip(*(encoding.parse_words(upload.body) for upload in uploads), strict=True)
        ]
        total, fault_count = encoding.decode(words, vector_count=len(uploads))
        return layout.unpack(total), fault_count
