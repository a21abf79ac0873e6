"""Running sums. Each upload is added as it arrives, so the server never holds all uploads in memory."""

from collections.abc import Collection, Sequence

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.protocol import fixed_point
from fedmdd_common.protocol.messages import Packet, Request, Upload
from fedmdd_server.aggregation.dispatcher import ClientDispatcher, ClientFailures


class RunningSums:
    """The running sums of one or more requests that go to the same sites in one exchange."""

    def __init__(self, requests: Sequence[Request], sites: Collection[str]) -> None:
        self.pending_sites = set(sites)
        self._sums = [_RunningSum(request, len(sites)) for request in requests]
        packets = [request.pack() for request in requests]
        self._is_bundled = len(packets) > 1
        self._packet = Packet.from_packets(packets) if self._is_bundled else packets[0]

    @property
    def timeout_seconds(self) -> float:
        """The time that a site has to reply to all the requests."""
        settings = self._sums[0].request.fitted.study.federation
        has_slow_stage = any(running_sum.stage.is_slow for running_sum in self._sums)
        if has_slow_stage:
            return max(settings.preparation_seconds, settings.deadline_seconds * (len(self._sums) - 1))
        return settings.deadline_seconds * len(self._sums)

    def collect_uploads(self, dispatcher: ClientDispatcher, timeout_seconds: float) -> ClientFailures:
        """Query the pending sites once, add the uploads that arrive in time, and return the failures."""
        site_metrics, failures = dispatcher.query_clients(
            "sums" if self._is_bundled else "sum",
            self._packet,
            self.pending_sites,
            timeout_seconds,
            self._add_upload,
        )
        self.pending_sites -= site_metrics.keys()
        dispatcher.recorder.record_site_metrics(
            {name: metrics for name, metrics in site_metrics.items() if metrics}, self._sums[0].stage
        )
        return failures

    def decode_totals(self) -> list[Floats]:
        """Return the flat total of each request, once every site has uploaded.

        Raises ValueError if a total cannot be a sum of valid vectors, and FedmddError if a site had values
        that are not finite or too large.
        """
        return [running_sum.decode_total() for running_sum in self._sums]

    def _add_upload(self, name: str, reply: Packet) -> dict[str, float]:
        """Add the vectors in a site's `reply` to the sums, and return the site's own metrics.

        Raises ValueError, and adds none of the vectors, if any is invalid.
        """
        replies = reply.to_packets() if self._is_bundled else [reply]
        site_metrics = Upload.model_validate_json(replies[0].head).figures
        vectors = [
            running_sum.parse_upload(packet.body)
            for running_sum, packet in zip(self._sums, replies, strict=True)
        ]
        for running_sum, words in zip(self._sums, vectors, strict=True):
            fixed_point.add_words(running_sum.words, words)
        return site_metrics


class _RunningSum:
    """The fixed-point accumulator of one request."""

    def __init__(self, request: Request, site_count: int) -> None:
        self.request, self.stage = request, get_stage(request)
        self._layout = self.stage.get_vector_layout(request)
        self._encoding = self._layout.create_encoding(site_count)
        self.words = self._encoding.create_zero_words()

    def parse_upload(self, body: bytes) -> fixed_point.Words:
        """Parse one site's uploaded `body`, and return its vector as fixed-point words.

        Without secure aggregation the values are unmasked, so they are validated too. Raises ValueError if
        `body` is malformed or fails that validation.
        """
        words = self._encoding.parse_words(body)
        if not self.request.fitted.study.privacy.secure_aggregation:
            vector, fault_count = self._encoding.decode(words, vector_count=1)
            if not fault_count:
                self._layout.validate_vector(vector)
        return words

    def decode_total(self) -> Floats:
        """Decode the accumulated fixed-point words, and return the flat sum of the sites' vectors.

        Raises ValueError if the total cannot be a sum of valid vectors, and FedmddError if a site had values
        that are not finite or too large.
        """
        total, fault_count = self._encoding.decode(self.words, vector_count=self._encoding.site_count)
        if fault_count:
            raise FedmddError(
                f"At {fault_count} of the sites, the stage {self.stage.name} gave values that are "
                "not finite, or too large. If training diverged, lower training.learning_rate."
            )
        return self._layout.validate_vector(total)
