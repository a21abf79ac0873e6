"""The study's `[federation]` and `[privacy]` tables."""

from typing import Literal

from pydantic import Field

from fedmdd_common.settings import Section


class FederationSettings(Section):
    """The `[federation]` table: rounds, aggregation strategy, quorum and timeouts."""

    rounds: int = Field(
        30,
        ge=1,
        le=100_000,
        description="The number of training rounds, each of which averages the sites' weight updates.",
    )
    strategy: Literal["fedavg", "fedprox", "fedavgm", "fedadam"] = Field(
        "fedavg", description="The federated optimisation algorithm."
    )
    proximal_mu: float = Field(
        0.1, gt=0, le=100, description="For fedprox: the coefficient of the proximal term."
    )
    server_momentum: float = Field(
        0.5, gt=0, lt=1, description="For fedavgm: the server's momentum coefficient."
    )
    server_learning_rate: float = Field(
        0.01, gt=0, le=1, description="For fedadam: the server's learning rate."
    )
    average_last: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The final model averages the weights of this last fraction of the rounds.",
    )
    patience: int = Field(
        0,
        ge=0,
        description="Early stopping: if above 0, stop after this many rounds without a lower validation "
        "loss, and keep the best round's weights.",
    )
    site_fraction: float = Field(
        1.0,
        gt=0,
        le=1,
        description="The minimum fraction of sites that train in a round. Fixed subsets of sites rotate.",
    )
    quorum: int | None = Field(
        None,
        ge=1,
        le=1000,
        examples=[3],
        description="The minimum number of sites on a roster. By default it is privacy.min_sites, and for a "
        "restart, a majority of the first roster.",
    )
    deadline_seconds: float = Field(
        300,
        gt=0,
        le=86_400,
        description="The timeout for a site's response, after which the run restarts without that site.",
    )
    preparation_seconds: float = Field(
        3600,
        gt=0,
        le=604_800,
        description="The timeout for a site's response in the stages that read the recordings.",
    )
    gather_seconds: float = Field(
        30,
        ge=0,
        le=86_400,
        description="How long a run waits for all invited sites to connect or approve, and for its roster "
        "after the server restarts.",
    )
    real_sites: bool = Field(
        True,
        description="Stratify metrics by site. Without noise, commands on local data set it by whether the "
        "subject table has a site column.",
    )


class PrivacySettings(Section):
    """The `[privacy]` table: secure aggregation and differential privacy."""

    secure_aggregation: bool = Field(
        True, description="Mask every site's vector, so that the server can read only their sum."
    )
    min_sites: int = Field(
        3,
        ge=1,
        le=1000,
        description="The minimum number of sites that contribute to a sum, or to one signal's part of it.",
    )
    noise: bool = Field(
        True,
        description="Clip each subject's contribution and add noise to every sum. "
        "privacy.epsilon implies it. A study without noise needs "
        "each hospital's approval. Feature selection and batch normalisation always run without it.",
    )
    epsilon: float | None = Field(
        None,
        ge=0.01,
        le=1000,
        examples=[3.0],
        description="Raises the noise until a run spends at most this privacy budget, "
        "and adds noise to counts.",
    )
    delta: float = Field(
        1e-5, ge=1e-12, le=0.01, description="The delta of (epsilon, delta)-differential privacy."
    )
    clip_norm: float = Field(
        0.5,
        gt=0,
        le=1000,
        description="With noise: the L2 norm to which one subject's gradient of the encoders is clipped.",
    )
    method: Literal["one-release", "gradient"] = Field(
        "one-release",
        description="The training method with epsilon. If it is omitted and model.encoder names a neural "
        "encoder, it is gradient.",
    )
    score_bins: int = Field(
        8,
        ge=2,
        le=256,
        description="The number of bins in the histogram of test predictions, which gives the ROC curve and "
        "the pooled AUC. With noise it is at most 8. Without noise, commands on local data use 256.",
    )
