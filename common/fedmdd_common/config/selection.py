"""The study's `[selection]` table."""

from typing import Literal

from pydantic import Field

from fedmdd_common.settings import Section

SelectionMethod = Literal["none", "kwho", "grey-wolf", "krill-herd"]


class SelectionSettings(Section):
    """The `[selection]` table: feature selection by a population-based search."""

    method: SelectionMethod = Field("none", description="The feature selection algorithm.")
    population: int = Field(
        30, ge=4, le=200, description="The number of feature subsets evaluated per iteration."
    )
    iterations: int = Field(
        40, ge=1, le=1000, description="The number of search iterations. Each needs one aggregation."
    )
    start_share: float = Field(
        0.5, ge=0.01, le=0.9, description="The fraction of features in the initial subsets."
    )
    feature_price: float = Field(
        0.01,
        ge=0,
        le=1,
        description="The penalty added to the error, times the fraction of features selected.",
    )
