"""Guards that fail when the protocol or the features change while their version numbers stay."""

import hashlib
import json

import numpy as np

from fedmdd_common.config.study import Study
from fedmdd_common.protocol import wire
from fedmdd_common.protocol.messages import Request
from fedmdd_common.protocol.roster import Roster
from fedmdd_common.signals.eeg.scalp import compute_scalp_features
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS, EegSettings
from fedmdd_common.signals.recording import Diagnostics
from fedmdd_common.signals.speech.extraction import extract_speech_features
from fedmdd_common.signals.speech.settings import SpeechSettings


def test_a_change_to_the_messages_raises_the_protocol_version():
    definitions = Roster.model_json_schema()["$defs"]
    fields = {name: sorted(schema.get("properties", ())) for name, schema in definitions.items()}
    layout = [fields, sorted(Request.model_fields), Study().model_dump(mode="json")]
    assert (wire.PROTOCOL_VERSION, hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:12]) == (
        1,
        "e5fb9190a10f",
    )


def test_a_change_to_the_features_raises_the_feature_version():
    rng = np.random.default_rng(0)
    eeg = compute_scalp_features(
        [rng.normal(size=(19, 4000)).cumsum(axis=1)],
        rate=200,
        settings=EegSettings(channels=TEN_TWENTY_CHANNELS),
        diagnostics=Diagnostics(),
    )
    voice = rng.normal(size=(1, 48_000)) * np.sin(np.arange(48_000) / 2000) ** 2
    speech = extract_speech_features(voice, rate=16_000, settings=SpeechSettings(embedding="none")).windows
    assert wire.FEATURE_VERSION == 1
    np.testing.assert_allclose(
        [np.abs(values).mean() for values in (*eeg, speech)], [1.3961, 0.21246, 3.6273], rtol=1e-3
    )
