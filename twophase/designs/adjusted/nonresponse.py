"""Failed assays as a further phase of sampling."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import (
    Column,
    Columns,
    Groups,
    as_groups,
    as_indicator,
    as_list,
    cross,
    get_column,
    truth_of,
)
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.raking import independent_columns
from twophase._numerics.scaling import standardize
from twophase._support.warnings import WeightWarning, warn
from twophase.designs.adjusted.base import AdjustedDesign
from twophase.designs.adjusted.response import NO_CHANCE, ResponseModel, ResponseStrata
from twophase.designs.adjusted.subject_reader import SubjectReader
from twophase.designs.base import ADJUSTMENTS, Design
from twophase.diagnostics.balance import as_scores, compare_columns, two_sided
from twophase.diagnostics.findings import Finding

_SLIM_CHANCE = 0.05


class NonresponseAdjusted(AdjustedDesign, tag="nonresponse design"):
    """A design whose sample is the subjects with a result. ``adjust_for_nonresponse`` makes one."""

    def __init__(
        self,
        parent: Design,
        data: pd.DataFrame,
        observed: Column,
        strata: Columns | None,
        model: str | None,
    ) -> None:
        parent.require_weights()
        if strata is not None and model is not None:
            raise ValueError("Give strata or a response model, and not both.")
        reader = SubjectReader(parent, data, parent.is_sampled)
        seen = _read_observed(reader, observed)
        self.response: ResponseStrata | ResponseModel
        specs: list[Any] = as_list(strata)
        chances = np.full(len(parent.subjects), np.nan)
        if model is not None:
            x, _, specs = reader.matrix(model, "every sampled subject")
            self.response = _response_model(reader, seen, x)
            self.given = ", ".join(specs)
        else:
            if strata is None:
                everyone = _default_strata(parent, seen)
                groups = everyone.take(parent.sample)
            else:
                groups = cross([reader.labels(spec, "strata") for spec in specs], len(seen))
            _refuse_thin_strata(groups, seen)
            self.response = ResponseStrata(seen, parent.sample_weights, groups)
            self.given = ", ".join(groups.names)
            if strata is None:
                chances = np.nan_to_num(self.response.rates, nan=1.0)[everyone.codes]
        chances[parent.sample] = self.response.chances
        is_observed = np.zeros_like(parent.is_sampled)
        is_observed[parent.sample] = seen
        super().__init__(parent, is_observed, parent.inclusion * chances)
        self.selected_on = _known_for_everyone(parent, data, specs) | self.selected_on
        self._add_notes(reader)

    def _add_notes(self, reader: SubjectReader) -> None:
        failed, sampled = self.parent.sample_size - self.sample_size, self.parent.sample_size
        if failed:
            how = f"at random, given {self.given}" if self.given else "completely at random"
            self.notes.append(
                f"{failed:,} of {sampled:,} sampled subjects have no result. They are assumed to "
                f"be missing {how}."
            )
        slim = self.response.chances < _SLIM_CHANCE
        if slim.any():
            message = (
                f"The estimated chance of a result is below {_SLIM_CHANCE:.0%} for "
                f"{reader.describe(slim)}, so a few weights are very large. Use coarser strata, a "
                "smaller response model, or MultipleImputation."
            )
            self.notes.append(warn(WeightWarning, message))

    @cached_property
    def sample_weights(self) -> Floats:
        """The observed subjects' weights."""
        response = self.response
        return (response.weights / response.chances)[response.observed]

    def both_phases(self, influence: Floats) -> Floats:
        """Apply the parent's variance, with response taken as one more trait of the subject."""
        return self.response.adjoint(self.parent.both_phases(self.response.linearize(influence)))

    def phase_two(self, influence: Floats) -> Floats:
        """Apply the variance that sampling and nonresponse add together."""
        return self.both_phases(influence) - self.phase_one(influence)

    def require_subcohort(
        self, who: str, members: Ints, is_case: Bools, *, failed_assays: bool = False
    ) -> Design:
        """Return the subcohort as it was drawn, to an estimator that allows for failed assays."""
        if not failed_assays:
            return super().require_subcohort(who, members, is_case)
        places = self._in_parent(members)
        return self.parent.require_subcohort(who, places, is_case, failed_assays=True)

    def _adjust(self, multiplicity: Floats, weights: Floats) -> Floats:
        return self.response.reweight(multiplicity[self.parent.sample], weights)

    def _check_own_rules(self, values: pd.DataFrame) -> list[Finding]:
        response = self.response
        residuals, count = response.observed - response.chances, len(response.observed)

        def pvalues(scores: Floats) -> Floats:
            new = response.unexplained(scores) / count
            return two_sided(residuals @ new, response.chances * (1 - response.chances) @ new**2)

        selected, share = values.take(self.parent.sample), response.observed.mean()
        scores = {name: as_scores(own, min(share, 1 - share)) for name, own in selected.items()}
        # A column with one value for everyone who has a result is a record of the failures.
        scores = {
            name: own
            for name, own in scores.items()
            if np.ptp(own[response.observed], axis=0).any()
        }
        return super()._check_own_rules(values) + compare_columns(
            "failed assays",
            scores,
            pvalues,
            "Beyond what the adjustment allows for, failure depends on {}. Add that to strata= or "
            "model= if it is related to the outcome or the marker.",
            "Failure shows no further dependence on {}.",
        )

    @property
    def description(self) -> str:
        """The design in a few words."""
        return f"{self.parent.description}, adjusted for nonresponse"

    def _own_columns(self) -> dict[str, Any]:
        chances = np.full(len(self.subjects), np.nan)
        chances[self.parent.sample] = self.response.chances
        own = {"selected": self.unadjusted.is_sampled, "response_probability": chances}
        return super()._own_columns() | own

    def _own_facts(self) -> dict[str, Any]:
        selected = self.parent.sample_size
        failed = selected - self.sample_size
        result = f"{failed:,} of {selected:,} selected ({failed / selected:.1%})"
        return super()._own_facts() | {"No result": result}

    def _own_tables(self) -> list[pd.DataFrame]:
        response = self.response
        if not isinstance(response, ResponseStrata):
            return super()._own_tables()
        strata = response.strata
        columns = {
            "selected": strata.counts(),
            "observed": strata.counts(response.observed),
            "response rate": response.rates,
        }
        table = pd.DataFrame(columns, strata.to_index())[strata.counts() > 0]
        return [*super()._own_tables(), table]


def _read_observed(reader: SubjectReader, observed: Column) -> Bools:
    column = reader.column(observed, "observed")
    groups = as_groups(column, allow_missing=True)
    if (groups.codes < 0).any() or any(truth_of(label) is None for label in groups.labels):
        raise ValueError(
            f"observed must be true or false for every sampled subject, and {column.name!r} is not. "
            f"If it is the measurement itself, pass observed=data[{column.name!r}].notna()."
        )
    seen = as_indicator(column)
    if not seen.any():
        raise ValueError(f"{column.name!r} says that no sampled subject was observed.")
    return seen


def _default_strata(design: Design, seen: Bools) -> Groups:
    """Return the design's cells, if it knows that they part the outcomes."""
    selection = design.selection
    if selection.cells is not None and selection.outcome_names:
        return selection.cells
    if not seen.all():
        raise ValueError(
            f"The design ({design.description}) does not know the outcome, and cases' assays often "
            "fail at another rate than others'. Give strata= or model=, with the outcome, the "
            "sampling strata and whatever else failure may depend on; or strata=[] if it is "
            "unrelated to everything."
        )
    return Groups.single(len(design.subjects))


def _refuse_thin_strata(strata: Groups, seen: Bools) -> None:
    sampled, observed = strata.counts(), strata.counts(seen)
    advice = "Give coarser strata=, such as the outcome alone, or a response model=."
    empty = (observed == 0) & (sampled > 0)
    if empty.any():
        raise ValueError(
            f"None of the {sampled[empty].sum():,} sampled from {strata.describe(empty)} was "
            f"observed, so weights cannot represent them. {advice}"
        )
    alone = (observed == 1) & (sampled > 1)
    if alone.any():
        raise ValueError(
            f"Only one subject was observed in {strata.describe(alone)}, and a variance needs two. "
            + advice
        )


def _response_model(reader: SubjectReader, seen: Bools, covariates: Floats) -> ResponseModel:
    x = np.vstack([np.ones(len(seen)), standardize(covariates)[0]])
    response = ResponseModel(seen, reader.design.sample_weights, x[independent_columns(x @ x.T)])
    hopeless = response.chances < NO_CHANCE
    if hopeless.any():
        raise ValueError(
            f"The response model gives {reader.describe(hopeless)} no chance of a result, so "
            "weights cannot represent them. Merge sparse categories, or remove a term."
        )
    return response


def _known_for_everyone(design: Design, data: pd.DataFrame, specs: list[Any]) -> dict[str, Any]:
    """Return the cohort's values of what response depended on, for estimators that model everyone."""
    if not specs or len(data) < len(design.subjects):
        return {}
    found, numbers = design.cohort.locate(data, design.is_sampled)
    if len(found) < len(design.subjects):
        return {}
    rows = np.empty(len(found), dtype=np.intp)
    rows[numbers[found.codes]] = found.rows
    columns = [get_column(data, spec, "strata").take(rows) for spec in specs]
    return {
        str(column.name): pd.Index(column, copy=True)
        for column in columns
        if column.notna().all() and column.name not in design.outcome_names
    }


ADJUSTMENTS["nonresponse"] = NonresponseAdjusted
