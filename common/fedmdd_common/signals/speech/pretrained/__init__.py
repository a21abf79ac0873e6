"""The registry of pretrained speech encoders. Each has a module here, and an entry in `PRETRAINED_ENCODERS`.

The server imports the registry, and deploy/Dockerfile imports it with only the few modules that its `weights`
stage copies. So an entry refers to its module only through `Lazy`.
"""

from fedmdd_common.runtime.lazy import Lazy
from fedmdd_common.signals.speech.pretrained.encoder import PretrainedEncoder
from fedmdd_common.storage.pinned_weights import PinnedWeights

PRETRAINED_ENCODERS: dict[str, PretrainedEncoder] = {
    encoder.name: encoder
    for encoder in [
        PretrainedEncoder(
            name="whisper-tiny",
            weights=PinnedWeights(
                repository="openai/whisper-tiny",
                revision="169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
                filename="model.safetensors",
                sha256="7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
                size_bytes=151_061_672,
                local_filename="model.safetensors",  # where users' weights directories have it
            ),
            sample_rate=16_000,
            preprocess=Lazy("fedmdd_common.signals.speech.pretrained.whisper:compute_log_mel"),
            build_model=Lazy("fedmdd_common.signals.speech.pretrained.whisper:build_model"),
            hop_seconds=0.02,
            feature_names=tuple(
                f"Whisper layer {layer + 1}: unit {unit}" for layer in range(4) for unit in range(384)
            ),
        ),
    ]
}


# The GE2E speaker encoder, in the wheel that its makers publish under the Apache License 2.0.
SPEAKER_WEIGHTS = PinnedWeights(
    repository="resemble-ai/Resemblyzer",
    revision="0.1.4",
    filename="Resemblyzer-0.1.4-py3-none-any.whl",
    sha256="8f12eb2f1a9982d32e8db7856de754709b59c93a77bcf0ff536584b619a9dd1f",
    size_bytes=15_747_704,
    url="https://files.pythonhosted.org/packages/d9/b5/"
    "d897d5de5b2123a1ad5d32e8e007d83f76582f5c32c60992577263bd7c7e/Resemblyzer-0.1.4-py3-none-any.whl",
)


def list_pinned_weights() -> list[PinnedWeights]:
    """Return the weights that `fedmdd data fetch` downloads and that the node image contains."""
    return [*(encoder.weights for encoder in PRETRAINED_ENCODERS.values()), SPEAKER_WEIGHTS]
