"""The study's `[analysis]` table."""

from pydantic import Field

from fedmdd_common.settings import Section
from fedmdd_common.signals.table.columns import ColumnName


class AnalysisSettings(Section):
    """The regression that `fedmdd analyze` fits to each marker."""

    covariates: tuple[ColumnName, ...] = Field(
        ("age", "sex"),
        max_length=10,
        description="What each effect is adjusted for: age, sex, or any of the plan's covariates.",
    )
    interaction: ColumnName | None = Field(
        None,
        examples=["sex"],
        description="Also test whether each effect differs by sex, or by a covariate of yes or no.",
    )

    def list_adjustments(self) -> list[str]:
        """Return the covariates, with the variable of any interaction."""
        return list(dict.fromkeys(filter(None, [*self.covariates, self.interaction])))
