"""A regression model of the user's own, with formulas, risks and the measures of prediction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twophase._inputs.columns import Column
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.probes import FAILURES, nearly_equal
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.own_code import changed_code
from twophase._inputs.times import FollowUp
from twophase._numerics.arrays import Bools, Floats
from twophase._numerics.degrees import critical_value
from twophase._storage.stored import attributes_of
from twophase._support.messages import check_alpha, check_choice
from twophase.designs.base import Design
from twophase.designs.population import population_of
from twophase.designs.sample import Sample, allows_several_rows
from twophase.models.equations.base import EquationModel
from twophase.models.equations.results import EquationResults
from twophase.models.glm.family import GLMFamily
from twophase.models.risks import LinearRisks
from twophase.models.survival.baseline import risk_limits
from twophase.protocols.estimator import Replicate
from twophase.protocols.risk_model import Hazard, OutcomeKind, Risks

_SMALLEST = 1e-300
_CERTAIN = 23.0  # a cumulative hazard that leaves six digits of the chance of no event
_STEP = 1e-5  # standard errors


class RegressionData(EquationModel):
    """What a user's regression model holds, and what the user supplies."""

    outcome_kind: ClassVar[OutcomeKind | None] = None
    further_params: ClassVar[dict[str, float]] = {}
    ratio_name: ClassVar[str | None] = None
    takes_entry: ClassVar[bool] = False
    _data_names = ("offset", "status", "entry")
    status: Bools | None
    entry: Floats | None

    def score_rows(self, params: Floats, linear: Floats) -> ArrayLike:
        """Return each row's unweighted score, rows by parameters. A subclass must define this.

        ``linear`` is ``self.exog`` times its coefficients, plus any offset. The outcome is
        ``self.endog``; for a survival model that is the exit time, and ``self.status`` the event.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score_rows(params, linear).")

    def risk(self, params: Floats, linear: Floats, time: Floats | float | None) -> ArrayLike:
        """Return each row's risk: by ``time`` from time 0, or with None of a binary outcome."""
        raise NotImplementedError(f"{type(self).__name__} must define risk(params, linear, time).")

    @cached_property
    def _index(self) -> pd.Index:
        return self.sample.index[self.sample.rows]

    def row_values(self, params: Floats, among: Bools | None = None) -> Floats:
        """Return the unweighted scores, rows by parameters, of the analysed rows or some alone."""
        model, index = self, self._index
        if among is not None:
            held = {name: vars(self)[name] for name in ("endog", "exog", *self._data_names)}
            kept = {name: own[among] for name, own in held.items() if own is not None}
            model, index = self._replace(**kept), index[among]
        linear = model.predict(params) + (0.0 if model.offset is None else model.offset)
        return self._as_values(model.score_rows(params, linear), index)

    @property
    def _code_name(self) -> str:
        return f"{type(self).__name__}.score_rows"

    def rebuild(self, data: pd.DataFrame | None = None, **changes: Any) -> Self:
        """Return the same model on other data, or with other arguments, such as ``design=``."""
        if self._sample is not None and self.fingerprint is not None:
            self._require_same_code()
            if self._state().keys() - attributes_of(type(self)).values():
                try:
                    super().rebuild()._replace(fingerprint=self.fingerprint)._require_same_code()
                except FAILURES as error:
                    raise ValueError(
                        f"This makes the model again by {type(self).__name__}.from_formula, which "
                        "loses a setting that you gave it. Make the setting a class attribute."
                    ) from error
        return super().rebuild(data, **changes)

    @property
    def follow_up(self) -> FollowUp | None:
        """The analysed rows' entry times, exit times and events, for a survival model."""
        return None if self.status is None else FollowUp(self.entry, self.endog, self.status)

    @property
    def _effect_names(self) -> list[str]:
        return self.require_formula().names


@dataclass(frozen=True)
class RegressionRisks(Risks):
    """The risks that a user's model gives. A survival model's score is taken at ``typical_time``."""

    model: RegressionData
    rows: LinearRisks
    origin: float | None
    typical_time: float | None

    def hazard(self, time: Floats | float | None) -> Floats:
        """Return minus the log of the chance of no event by a time, from time 0."""
        linear = self.rows.score
        risks = np.asarray(self.model.risk(self.rows.params, linear, time), dtype=np.float64)
        if risks.shape != linear.shape or not ((risks >= 0) & (risks <= 1)).all():
            raise ValueError(f"{type(self.model).__name__}.risk must give each row a probability.")
        return -np.log1p(-np.minimum(risks, 1 - 1e-16))

    def _since_origin(self, time: float | None) -> Floats:
        if not self.origin:
            return self.hazard(time)
        before = self.hazard(self.origin)
        if before.max(initial=0.0) > _CERTAIN:
            raise ValueError(
                f"{type(self.model).__name__}.risk is 1, to within rounding, by {self.origin:g}, so "
                "it gives no risk from then on. Measure time from nearer to that start."
            )
        return self.hazard(time) - before

    def risk(self, time: float | None) -> Floats:
        """Return the predicted risks."""
        return -np.expm1(-self._since_origin(time))

    def linear(self, time: float | None) -> Floats:
        """Return the log cumulative hazard up to a time, or the log odds."""
        hazard = np.maximum(self._since_origin(time), _SMALLEST)
        return np.log(np.expm1(hazard) if time is None else hazard)

    @cached_property
    def score(self) -> Floats:
        """The log odds, or the log cumulative hazard."""
        return replace(self, origin=None).linear(self.typical_time)


class RegressionResults(EquationResults, tag="regression fit"):
    """A fit of a ``RegressionModel``. ``predict`` gives its linear predictor."""

    model: RegressionData

    def __init__(self, model: RegressionData, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        times = None if model.status is None else model.endog[model.status]
        self.typical_time = None if times is None else float(np.median(times))
        linear = self.linear_predictor(model.covariates)
        self.tried_linear = linear.mean() + linear.std() * np.linspace(-2, 2, 5)
        self.tried_risks = self._try_risk()

    def _try_risk(self) -> Floats | None:
        """Return what tells the user's ``risk`` from another; None if it is not defined."""
        times = [self.typical_time and self.typical_time * factor for factor in (0.5, 1, 2)]
        try:
            with np.errstate(all="ignore"):
                found = [self.model.risk(self.params, self.tried_linear, time) for time in times]
                return np.array(found, dtype=np.float64).ravel()
        except (NotImplementedError, *FAILURES):  # a prediction will report it
            return None

    @property
    def ratio_name(self) -> str | None:  # type: ignore[override]
        """What the exponential of a coefficient is, if it is anything."""
        return self.model.ratio_name

    @property
    def outcome_kind(self) -> OutcomeKind | None:
        """What the fit gives a subject's risk of; None if it gives none."""
        return self.model.outcome_kind

    def _risks(
        self,
        covariates: Covariates,
        origin: float | None,
        params: Floats,
        replicate: Replicate | None = None,
    ) -> RegressionRisks:
        if self.tried_risks is not None:
            now = self._try_risk()
            if now is None or not nearly_equal(now, self.tried_risks):
                raise changed_code([f"{type(self.model).__name__}.risk"])
        return RegressionRisks(
            self.model, LinearRisks(covariates, params), origin, self.typical_time
        )

    def _slopes(self, risks: RegressionRisks, time: float | None) -> Floats:
        """Return the derivatives of some rows' risks, rows by parameters."""
        rows, steps = risks.rows, _STEP * np.sqrt(self.covariance.diagonal()) + _SMALLEST

        def moved(step: Floats) -> Floats:
            return replace(risks, rows=LinearRisks(rows.covariates, rows.params + step)).risk(time)

        return np.array([moved(step) - moved(-step) for step in np.diag(steps)]).T / (2 * steps)

    def risk_influence(self, risks: Risks, time: float | None) -> Callable[[Floats], Floats]:
        """Return what turns a measure's slopes in the fitted rows' risks into subjects' influence."""
        slopes = self._slopes(cast(RegressionRisks, risks), time)
        return lambda on_risk: self.solution.influence @ (on_risk @ slopes)

    def risks_in(self, data: pd.DataFrame) -> Floats | Hazard:
        """Return each row's risk or, for a survival model, its cumulative hazard as a function."""
        profiles = self.profiles(data, extrapolate=True)
        risks = self._risks(profiles.covariates, None, self.params)
        if self.outcome_kind == "survival":
            return lambda times: profiles.for_every_row(risks.hazard(times[profiles.complete]))
        return profiles.for_every_row(risks.risk(None))

    def predict_risk(
        self, newdata: Any, time: float | None = None, *, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Return each row's risk as ``estimate``, ``se``, ``lower`` and ``upper``.

        Parameters
        ----------
        newdata : DataFrame
            A row per profile.
        time : float, optional
            For a survival model, the time by which the risk is.
        alpha : float
            The limits are at level ``1 - alpha``, and are formed on log(-log(1 - risk)).
        """
        if (time is None) == (self.outcome_kind == "survival"):
            raise ValueError("Give time= for a survival model, and for no other.")
        if time is not None and (np.ndim(time) or not 0 <= time < np.inf):
            raise ValueError("time must be one number, and not negative.")
        profiles = self.profiles(newdata)
        risks = self._risks(profiles.covariates, None, self.params)
        risk, (se, degrees) = risks.risk(time), self.combination_errors(self._slopes(risks, time))
        limits = risk_limits(risk, se, critical_value(check_alpha(alpha), degrees))
        table = profiles.for_every_row(np.column_stack([risk, se, *limits]))
        return pd.DataFrame(table, profiles.frame.index, ["estimate", "se", "lower", "upper"])


class RegressionModel(RegressionData, tag="regression model"):
    """The base of your own regression model. Define ``score_rows`` and, to predict, ``risk``.

    The subclass then has ``from_formula``, the design's variance, the bootstrap, ``rake``,
    ``evaluate`` and ``added_value``. Its parameters are the formula's coefficients, and then the
    further ones. The coefficients start at 0, unless ``fit`` is given ``start_params``.

    Attributes
    ----------
    title : str
        The summary's title.
    outcome_kind : {"binary", "survival", None}
        Whether the outcome is an indicator, ``Surv(time, event)``, or any number.
    further_params : dict
        The name and starting value of each parameter that is not a coefficient.
    ratio_name : str, optional
        What the exponential of a coefficient is, such as ``"hazard ratio"``.
    takes_entry : bool
        Whether ``score_rows`` allows for ``self.entry``. If not, delayed entry is refused.

    Examples
    --------
    >>> class Exponential(tp.RegressionModel):
    ...     outcome_kind = "survival"
    ...     def score_rows(self, params, linear):
    ...         return self.exog * (self.status - self.endog * np.exp(linear))[:, None]
    ...     def risk(self, params, linear, time):
    ...         return -np.expm1(-time * np.exp(linear))
    >>> fit = Exponential.from_formula("Surv(time, event) ~ age", tp.datasets.wilms()).fit()
    >>> list(fit.params.index)
    ['Intercept', 'age']
    """

    title = "Regression by estimating equations"
    _results_class = RegressionResults

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError(f"Make the model with {type(self).__name__}.from_formula.")

    @classmethod
    def from_formula(
        cls,
        formula: str | Formula,
        data: pd.DataFrame,
        design: Design | None = None,
        *,
        id: Column | None = None,
        subset: Column | None = None,
    ) -> Self:
        """Make the model from a formula and a frame. The arguments are those of ``GLM``'s."""
        check_choice("outcome_kind", cls.outcome_kind, ("binary", "survival", None))
        formula = Formula.read(formula, data).about(population_of(data, design, id))
        if formula.has_entry and not cls.takes_entry:
            raise ValueError(
                f"{cls.__name__} does not allow for delayed entry. If score_rows uses self.entry, "
                "set takes_entry = True."
            )
        is_survival = cls.outcome_kind == "survival"
        several_rows = formula.has_entry if is_survival else allows_several_rows(design, id)
        sample = Sample.select(data, design, id=id, subset=subset, several_rows=several_rows)
        sample, rows = sample.complete_rows(data, formula)
        follow_up = formula.follow_up(rows) if is_survival else None
        if follow_up is None:
            family = GLMFamily.read("binomial" if cls.outcome_kind else "gaussian")
            endog = family.read_outcome(formula.response(rows))
        else:
            endog = follow_up.exit
            if not sample.one_row_each:
                follow_up.refuse_overlap(sample.subjects, sample.ids)
        terms, covariates = Terms.learn(formula, rows)
        model = cls.__new__(cls)
        model.status, model.entry = (
            (follow_up.event, follow_up.entry) if follow_up else (None, None)
        )
        model.fingerprint = None
        model.offset, model.has_offset = covariates.offset, covariates.offset is not None
        model.start = np.append(np.zeros(len(terms.names)), list(cls.further_params.values()))
        model._attach(
            endog,
            covariates.exog,
            sample,
            outcome=formula.outcome,
            names=[*terms.names, *cls.further_params],
            terms=terms,
            frame=data,
            options={"id": id, "subset": subset},
        )
        sample.require_reach(follow_up or endog, covariates)
        return model
