"""A cohort with values to impute, and the joint model that they come from."""

from __future__ import annotations

from functools import cached_property

from statsmodels.genmod import families

from twophase.designs.base import Design
from twophase.diagnostics.findings import Finding
from twophase.missing.imputation.checks import (
    check_normality,
    check_selection_variables,
    given_outcome,
)
from twophase.missing.imputation.joint import Joint
from twophase.missing.imputation.markers import Markers
from twophase.missing.imputation.predictors import ImputationPredictors
from twophase.missing.imputation.template import ImputedCohort
from twophase.missing.imputation.variables import is_smooth
from twophase.models.base import Model
from twophase.models.results import NotValidError
from twophase.protocols.outcome_likelihood import OutcomeLikelihood


class ImputationData(Model):
    """What an imputation holds. ``MultipleImputation`` reads it, and draws and pools."""

    cohort: ImputedCohort
    predictors: ImputationPredictors
    given_design: Design | None
    analysis_title: str
    check_selection: bool

    @property
    def title(self) -> str:  # type: ignore[override]
        """The title of the summary."""
        return f"{self.analysis_title}, by multiple imputation"

    @property
    def design(self) -> Design | None:
        """The design, or None if the measured subjects are simply those who have values."""
        self.sample  # noqa: B018 (refuses once the data is removed)
        return self.given_design

    @property
    def family(self) -> families.Family:
        """The family of a generalized linear model."""
        if self.kind is None:
            raise NotValidError("Only a generalized linear model has a family.")
        return self.kind.family

    @property
    def is_likelihood(self) -> bool:
        """Always false: pooled estimates maximise nothing."""
        return False

    @property
    def _effect_names(self) -> list[str]:
        assert self.terms is not None
        return self.param_names[: len(self.terms.names)]

    @cached_property
    def likelihood(self) -> OutcomeLikelihood[Model]:
        """The analysis model's likelihood, as a function of the imputed variables."""
        decoders = {variable.name: variable.decode for variable in self.cohort.variables}
        return self.cohort.template.outcome_likelihood(decoders)

    @cached_property
    def joint(self) -> Joint:
        """The fit of the outcome and the imputed variables together, which imputations come from."""
        cohort, likelihood = self.cohort, self.likelihood
        start = cohort.template.solve()
        factors = [factor for own in likelihood.formulas for factor in own.parsed.factors]
        smooth = all(is_smooth(variable, factors) for variable in cohort.variables)
        markers = Markers(cohort.variables, self.predictors.values)
        return Joint(likelihood, markers, start.params, start.diverging, cohort.ranks, smooth)

    def findings(self) -> list[Finding]:
        """Check the imputation model against the measured subjects."""
        linear = given_outcome(self.predictors, self.likelihood.response)
        found = [each for own in self.cohort.variables for each in check_normality(own, linear)]
        if self.check_selection and self.joint.converged:
            found += check_selection_variables(self.joint, self.predictors)
        return found
