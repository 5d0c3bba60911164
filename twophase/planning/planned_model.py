"""The model that a study will fit, on a cohort that lacks its marker: one class for each outcome."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, check_frame, get_column
from twophase._inputs.formulas.expression import Expression
from twophase._inputs.formulas.formula import Formula, parse_for, surv_arguments
from twophase._inputs.formulas.parsing import Term
from twophase._inputs.formulas.terms import Terms
from twophase._inputs.subjects import Subjects, column_name
from twophase._numerics.arrays import Bools, Floats, Ints, group_sums
from twophase._support.messages import some
from twophase.designs.base import Design
from twophase.models.base import Model
from twophase.models.cox.model import CoxPH
from twophase.models.glm.model import GLM
from twophase.models.marginalized.model import MarginalizedTransition
from twophase.models.wrapper import ResultsWrapper

MAX_SUBJECTS = 1_000_000
_OFFSET = "_marker_effect"


class PlannedModel:
    """A formula, the cohort's complete rows, and the marker's assumed coefficients.

    Attributes
    ----------
    data, rows : the complete rows, without the marker, and their positions in the user's frame.
    effects : the assumed coefficient of each of the marker's terms.
    slopes : what a unit of the marker adds to each row's linear predictor.
    """

    kind: ClassVar[str]
    model_class: ClassVar[type[Model]]
    fixed_options: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        data: pd.DataFrame,
        formula: str,
        name: str,
        effect: Any,
        id: Column | None,
        options: Mapping[str, Any],
    ) -> None:
        self.name = name
        self.data, self.id = data.drop(columns=name, errors="ignore"), id
        self.options = {**self.fixed_options, **options}
        self.subjects = Subjects.read(self.data, id)
        if len(self.subjects) > MAX_SUBJECTS:
            raise ValueError(
                f"The cohort has {len(self.subjects):,} subjects; the limit is {MAX_SUBJECTS:,}."
            )
        trial = self.data.assign(**{name: self.subjects.expand(self._trial_marker(), np.nan, name)})
        self.formula = Formula.read(formula, trial, known=("within", "between"))
        _check_marker(self.formula, name)
        built = self.build(trial)
        self.working_formula = _without_marker(self.formula, name, built.require_formula())
        self.rows: Ints = np.sort(built.sample.rows)
        if len(self.rows) < len(data):
            self.data = self.data.take(self.rows)
            self.subjects = Subjects.read(self.data, id)
        self.effects, self.slopes = self._read_effects(effect)

    def _trial_marker(self) -> Floats:
        return np.linspace(1, 2, len(self.subjects))

    def _read_effects(self, effect: Any) -> tuple[dict[str, float], Floats]:
        marker = self._trial_marker()
        once, twice = (self.build(self.with_marker(times * marker)) for times in (1, 2))
        per_unit = once.sample.like_data(twice.exog - once.exog, once.require_formula().names)
        per_unit = per_unit.loc[:, per_unit.any()].div(marker[self.subjects.codes], axis=0)
        terms = list(per_unit.columns)
        if not isinstance(effect, Mapping):
            effect = {self.name if len(terms) > 1 else terms[0]: effect}
        unknown = [term for term in effect if term not in terms]
        if unknown:
            raise ValueError(
                f"effect is given for {some(unknown)}, but the marker's terms are {some(terms)}."
            )
        effects = {term: float(effect.get(term, 0.0)) for term in terms}
        return effects, per_unit.to_numpy() @ list(effects.values())

    def with_marker(self, marker: Floats) -> pd.DataFrame:
        """Return the cohort with a marker, given by subject."""
        return self.data.assign(**{self.name: marker[self.subjects.codes]})

    def build(
        self,
        cohort: pd.DataFrame,
        design: Design | None = None,
        formula: Formula | None = None,
        **options: Any,
    ) -> Model:
        """Make the model, with the planned formula unless another is given."""
        formula = formula or self.formula
        return self.model_class.from_formula(
            formula, cohort, design, id=self.id, **self.options | options
        )

    @cached_property
    def working_fit(self) -> ResultsWrapper:
        """The fit of the cheap covariates alone."""
        return self.build(self.data, formula=self.working_formula).fit()

    @cached_property
    def strata(self) -> pd.Series | None:
        """Each row's stratum of the baseline hazard, if the model has several."""
        model = self.working_fit.model
        groups = model.strata
        return None if groups is None else model.sample.like_data(groups.codes).rename("stratum")

    @cached_property
    def can_match(self) -> bool:
        """Whether matched sets can stand in for the strata: no subject changes stratum."""
        strata = self.strata
        return strata is None or strata.groupby(self.subjects.codes).nunique().max() == 1

    @cached_property
    def matched_formula(self) -> Formula:
        """The formula without ``strata()``, for sets that are matched on the strata."""
        terms = [
            tuple(replace(f, text=re.sub(r"^strata\(", "interaction(", f.text)) for f in term)
            for term in self.formula.parsed.terms
            if not all(factor.is_call_of("strata") for factor in term)
        ]
        return self.formula if self.strata is None else _with_terms(self.formula, terms)

    @property
    def outcome_columns(self) -> list[str]:
        """The columns that the outcome is made of."""
        response = self.formula.parsed.response
        return [] if response is None else self.formula.columns_of([response])

    def likelihood_of_marker(self, marker: Floats) -> Callable[[Floats], Floats]:
        """Fit the other parameters given a marker; return subjects' log-likelihoods of any other."""
        cheap, codes = self.working_formula, self.subjects.codes
        formula = replace(
            cheap, text=f"{cheap.text} + offset({_OFFSET})", columns=[*cheap.columns, _OFFSET]
        )
        fitted = self.slopes * marker[codes]
        fit = self.build(self.data.assign(**{_OFFSET: fitted}), formula=formula).fit()
        whole, params = self._with_trial_marker, fit.params.to_dict() | self.effects
        whole = whole._replace(**whole.matrices_of(self.with_marker(marker)))
        likelihood = whole.outcome_likelihood({self.name: np.asarray}, to_impute=False)
        start = likelihood.start(np.array([params[name] for name in whole.param_names]))
        everyone = np.arange(len(marker))
        return lambda other: likelihood.loglike(
            likelihood.prepare(self.name, other[None], everyone), start
        )[0]

    @cached_property
    def _with_trial_marker(self) -> Model:
        return self.build(self.with_marker(self._trial_marker()))

    @cached_property
    def response(self) -> Floats:
        """Each row's event or response, as 0 or 1."""
        return self._by_row(self.working_fit.model, self.working_fit.model.endog)

    @cached_property
    def is_case(self) -> Bools:
        """Whether each subject has an event, or a response, in any row."""
        return self.by_subject(self.response) > 0

    @property
    def residuals(self) -> Floats:
        """Each subject's outcome less its risk under the working model."""
        return self.by_subject(self.response - self.working_fit.predict().to_numpy())

    @property
    def outcome_arguments(self) -> list[Column]:
        """The outcome as designs take it: the response, or ``[entry,] time, event``."""
        return [self._argument(self.formula.parsed.response, self.response, "outcome")]

    def _argument(self, expression: Expression | None, values: Floats, name: str) -> Column:
        if expression is not None and expression.is_name:
            return expression.text
        return pd.Series(values, self.data.index, name=name)

    @staticmethod
    def _by_row(model: Model, values: Any) -> Floats:
        return model.sample.like_data(values.astype(np.float64)).to_numpy()

    @cached_property
    def row_counts(self) -> Ints:
        """Each subject's number of rows."""
        return np.bincount(self.subjects.codes)

    def by_subject(self, values: Floats) -> Floats:
        """Add up a value for each row."""
        return group_sums(self.subjects.codes, values, len(self.subjects))

    def by_id(self, values: pd.Series) -> Floats:
        """Put values that a fit indexes by id in the order of the subjects."""
        return values.reindex(self.subjects.ids).to_numpy()


class SurvivalModel(PlannedModel):
    """A Cox model."""

    kind = "survival"
    model_class = CoxPH

    @cached_property
    def response(self) -> Floats:
        """Each row's event."""
        return self._by_row(self.working_fit.model, self.working_fit.model.status)

    @property
    def residuals(self) -> Floats:
        """Each subject's martingale residual under the working model."""
        return self.by_subject(self.working_fit.resid_martingale.to_numpy())

    @cached_property
    def outcome_arguments(self) -> list[Column]:
        """The outcome as designs take it: ``[entry,] time, event``."""
        model = self.working_fit.model
        values = {"entry": model.entry, "time": model.endog, "event": model.status}
        names = list(values)[0 if self.formula.has_entry else 1 :]
        return [
            self._argument(expression, self._by_row(model, values[name]), name)
            for name, expression in zip(
                names, surv_arguments(self.formula.parsed.response) or (), strict=True
            )
        ]


class BinaryModel(PlannedModel):
    """A logistic model."""

    kind = "binary"
    model_class = GLM
    fixed_options: ClassVar[dict[str, Any]] = {"family": "binomial"}


class LongitudinalModel(PlannedModel):
    """A marginalized transition model."""

    kind = "longitudinal"
    model_class = MarginalizedTransition


def plan_model(
    data: pd.DataFrame,
    formula: str,
    name: str,
    effect: Any,
    id: Column | None,
    visit: Column | None,
    options: Mapping[str, Any] | None,
) -> PlannedModel:
    """Choose the model: Cox for ``Surv(...)``, longitudinal given ``visit``, and else logistic."""
    check_frame(data)
    if not isinstance(formula, str):
        raise TypeError(f"formula must be text; got {type(formula).__name__}.")
    options = dict(options or {})
    reserved = sorted(options.keys() & {"design", "estimator", "family", "id", "subset", "visit"})
    if reserved:
        raise ValueError(f"options may not set {some(reserved)}.")
    data, id = _as_column(data, id, "id")
    data, visit = _as_column(data, visit, "visit")
    response = parse_for(formula, data).response
    if response is None:
        raise ValueError(f"The formula {formula!r} needs an outcome left of the ~.")
    if visit is not None:
        return LongitudinalModel(data, formula, name, effect, id, options | {"visit": visit})
    kind = SurvivalModel if response.is_call_of("Surv") else BinaryModel
    model = kind(data, formula, name, effect, id, options)
    if kind is BinaryModel and not model.subjects.one_row_each:
        raise ValueError("Subjects have several rows. For a longitudinal outcome, give visit=.")
    return model


def _as_column(data: pd.DataFrame, spec: Column | None, role: str) -> tuple[pd.DataFrame, Any]:
    """Put an argument in the frame, so that it follows the rows that are kept."""
    if spec is None or column_name(data, spec) is not None:
        return data, None if spec is None else column_name(data, spec)
    return data.assign(**{f"_{role}": get_column(data, spec, role)}), f"_{role}"


def _check_marker(formula: Formula, name: str) -> None:
    factors = [factor for factor in formula.parsed.factors if name in factor.values]
    if not factors:
        raise ValueError(f"The formula {formula.text!r} does not have the marker, {name!r}.")
    transformed = [factor.text for factor in factors if not factor.is_name]
    if transformed:
        raise ValueError(
            f"Write the marker bare, and not as {transformed[0]}: describe it on the scale on "
            "which it enters the model, or as 0/1 with prevalence=."
        )


def _without_marker(formula: Formula, name: str, learnt: Terms) -> Formula:
    """Return the formula without the marker's terms, or those that strata absorb."""
    blocks = [{text for text, _ in block} for block in learnt.blocks]

    def is_kept(term: Term) -> bool:
        is_special = any(f.is_call_of("strata") or f.is_call_of("offset") for f in term)
        has_columns = not learnt.absorbed or {factor.text for factor in term} in blocks
        return (is_special or has_columns) and not any(name in factor.values for factor in term)

    return _with_terms(formula, list(filter(is_kept, formula.parsed.terms)))


def _with_terms(formula: Formula, terms: list[Term]) -> Formula:
    response = formula.parsed.response
    assert response is not None
    right = [str(int(formula.parsed.has_intercept)), *(":".join(map(_quoted, t)) for t in terms)]
    columns = formula.columns_of([response, *(factor for term in terms for factor in term)])
    return replace(formula, text=f"{_quoted(response)} ~ {' + '.join(right)}", columns=columns)


def _quoted(factor: Expression) -> str:
    if factor.is_name:
        return f"`{factor.text}`"
    is_call = factor.text.endswith(")") and any(map(factor.is_call_of, factor.functions))
    return factor.text if is_call else f"{{{factor.text}}}"
