"""The whole cohort as a sieve fit reads it: who is measured, and the model's columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from twophase._inputs.columns import Column, as_indicator
from twophase._inputs.formulas.categories import Category
from twophase._inputs.formulas.factors import Factor, evaluate_factors
from twophase._inputs.formulas.formula import Formula
from twophase._inputs.formulas.memory import State
from twophase._inputs.formulas.terms import Covariates, Terms
from twophase._inputs.rows import Rows
from twophase._inputs.subjects import Subjects
from twophase._numerics.arrays import Bools, Floats, Ints
from twophase._numerics.sieve.problem import Products
from twophase._storage.stored import Stored
from twophase._support.messages import counted, some
from twophase.designs.adjusted.subject_reader import refuse_placeholder
from twophase.designs.alignment import align_cohort
from twophase.designs.base import Design
from twophase.designs.chance import BEYOND_CHANCE
from twophase.designs.sample import Sample, check_design
from twophase.missing.conditioning import Variable


@dataclass(frozen=True, eq=False)
class Members(Stored, tag="sieve members"):
    """The analysed subjects, measured or not, and their numbers in the design."""

    sample: Sample
    design: Design | None
    numbers: Ints

    @classmethod
    def of_frame(
        cls, data: pd.DataFrame, design: Design | None, subset: Column | None = None
    ) -> Members:
        """Match a frame's rows to all of the design's subjects."""
        check_design(design)
        if design is None:
            found = Subjects.read(data, None)
            numbers = found.codes
        else:
            found, numbers = align_cohort(design, data, "A sieve fit")
            found.refuse_several_rows(data, "a sieve fit takes one a subject")
        members = cls(
            Sample(None, found.index, found.rows, found.codes, found.ids), design, numbers
        )
        if subset is None:
            return members
        kept = as_indicator(Rows(data, found.rows).column(subset, "subset"))
        if design is not None:
            _refuse_expensive_subset(kept, design, numbers)
        return members.keep(kept)

    def keep(self, kept: Bools) -> Members:
        """Keep some of the subjects."""
        return Members(self.sample.keep(kept), self.design, self.numbers[kept])

    @property
    def is_sampled(self) -> Bools:
        """Whether each subject was sent for measurement; with no design, anyone may have been."""
        if self.design is None:
            return np.ones(len(self.numbers), dtype=bool)
        return self.design.is_sampled[self.numbers]

    def read(
        self,
        data: pd.DataFrame,
        cheap_gaps: Callable[[Rows], dict[str, Bools]],
        expensive: list[str],
    ) -> tuple[Members, Bools]:
        """Deal with missing cheap values, and return who has every expensive one."""
        measured = self.is_sampled
        if not measured.any():
            raise ValueError("None of the subjects analysed is sampled.")
        failed = Rows(data, self.sample.rows[measured]).missing(expensive)
        if failed:
            measured[measured] = ~np.logical_or.reduce(list(failed.values()))
        missing = cheap_gaps(Rows(data, self.sample.rows))
        if not missing:
            return self, measured
        lacking = np.logical_or.reduce(list(missing.values()))
        chance = (~measured).mean() ** lacking.sum()
        only_unmeasured = not measured[lacking].any() and chance < BEYOND_CHANCE
        if self.design is not None or only_unmeasured:
            counts = ", ".join(
                f"{n!r} for {counted(f.sum(), 'subject')}" for n, f in missing.items()
            )
            raise ValueError(
                f"Values are missing: {counts} ({some(self.sample.ids[lacking])}). A sieve fit "
                "needs the outcome and the cheap covariates of the whole cohort. List a column in "
                "expensive= if only the sample has it, or leave subjects out with subset=."
            )
        sample, kept = self.sample.complete(missing)
        return Members(sample, None, self.numbers[kept]), measured[kept]


@dataclass(frozen=True, eq=False)
class SplitColumns(Stored, tag="sieve columns"):
    """The model's columns as ``Products``, and each subject's support point or -1."""

    cheap: Floats
    features: Floats
    feature_of: Ints
    point: Ints

    @classmethod
    def build(
        cls, cheap: Floats, features: Floats, feature_of: Ints, measured: Bools
    ) -> SplitColumns:
        """Find the support from the features of the measured subjects."""
        order = np.lexsort(features)
        opens = np.append(True, np.diff(features[:, order], axis=1).any(axis=0))
        point = np.full(len(measured), -1)
        point[np.flatnonzero(measured)[order]] = np.cumsum(opens) - 1
        return cls(cheap, features[:, order[opens]], feature_of, point)

    @property
    def products(self) -> Products:
        """The columns, for the kernel."""
        return Products(self.cheap, self.features, self.feature_of)

    @property
    def measured(self) -> Bools:
        """Whether each subject is measured."""
        return self.point >= 0

    def matrix(self, fill: Any = np.nan) -> Floats:
        """Return subjects by columns, given the features of the unmeasured or one value for them."""
        features = self.features[:, self.point]
        features[1:, ~self.measured] = fill
        return (self.cheap * features[self.feature_of]).T


def _refuse_expensive_subset(kept: Bools, design: Design, numbers: Ints) -> None:
    """Refuse a subset that only the sample's measurements can have defined."""
    advice = "A sieve fit needs a subset that is defined by cheap variables."
    refuse_placeholder(design, pd.Series(kept, name="subset"), numbers, advice)
    outside = kept[~design.unadjusted.is_sampled[numbers]]
    is_by_rank = (design.unadjusted.inclusion == 0).any()  # so that there are no chances to judge
    if is_by_rank and kept.any() and not kept.all() and outside.all() == outside.any():
        raise ValueError(f"'subset' is the same for everyone outside the sample. {advice}")


def require_measured(measured: Bools, expensive: list[str]) -> None:
    """Refuse a cohort in which hardly anyone is measured."""
    if measured.sum() < 3:
        raise ValueError(
            f"{some(expensive)} is known for {counted(measured.sum(), 'sampled subject')}. Merge "
            "the measurements into the data before fitting."
        )


def split_formula(
    formula: Formula, rows: Rows, measured: Bools, expensive: list[str], intercept: bool
) -> tuple[Terms, Covariates, SplitColumns, list[Variable]]:
    """Learn cheap factors on the cohort and expensive ones on the measured subjects."""
    expressions = formula.parsed.factors
    sources = {e.text: tuple(formula.columns_of([e])) for e in expressions}
    costly = [e for e in expressions if set(sources[e.text]) & set(expensive)]
    for expression in costly:
        if expression.is_call_of("strata") or expression.is_call_of("offset"):
            raise ValueError(f"{expression.text} cannot use an expensive covariate.")
        mixed = [name for name in sources[expression.text] if name not in expensive]
        if mixed:
            raise ValueError(
                f"{expression.text} mixes an expensive covariate with {some(mixed)} in one "
                "expression. Write a product as an interaction, x:z, or compute the value as a "
                "column and list that in expensive=."
            )
    states: dict[str, State] = {}
    factors = evaluate_factors(
        formula, rows, states, only=[e for e in expressions if e not in costly]
    )
    of_measured = evaluate_factors(formula, rows.keep(measured), states, only=costly)
    stand_in = np.maximum(np.cumsum(measured) - 1, 0)
    factors |= {text: _take(factor, stand_in) for text, factor in of_measured.items()}
    terms, covariates = Terms.of_factors(formula, rows, factors, states, intercept)

    ones, measured_ones = np.ones((1, len(rows))), np.ones((1, int(measured.sum())))
    cheap, features = [ones] * terms.has_intercept, [measured_ones] * terms.has_intercept
    variables: dict[str, Variable] = {}
    for block in terms.blocks:
        own, feature = ones, measured_ones
        for use in block:
            is_costly = use[0] in of_measured
            columns = terms.factor_columns(use, (of_measured if is_costly else factors)[use[0]])
            own = _outer(ones.repeat(len(columns), 0) if is_costly else columns, own)
            feature = _outer(
                columns if is_costly else measured_ones.repeat(len(columns), 0), feature
            )
            if not is_costly:
                variables.setdefault(use[0], Variable(use[0], sources[use[0]], columns))
        cheap.append(terms.kept(block, own))
        features.append(terms.kept(block, feature))
        texts = [text for text, _ in block if text not in of_measured]
        if len(texts) > 1:
            name = ":".join(texts)
            variables[name] = Variable(name, sum((sources[text] for text in texts), ()), own)
    for expression in expressions:
        text, factor = expression.text, factors[expression.text]
        if expression.is_call_of("strata") and isinstance(factor, Category):
            variables[text] = Variable(text, sources[text], codes=factor.groups.codes)
        elif expression.is_call_of("offset") and not isinstance(factor, Category):
            variables[text] = Variable(text, sources[text], factor)

    every = np.vstack([measured_ones, *features])
    keys = [row.tobytes() for row in every]
    used, feature_of = np.unique([keys.index(key) for key in keys], return_inverse=True)
    split = SplitColumns.build(np.vstack(cheap), every[used], feature_of[1:], measured)
    return terms, replace(covariates, exog=split.matrix()), split, list(variables.values())


def _outer(slow: Floats, fast: Floats) -> Floats:
    return (slow[:, None] * fast).reshape(-1, fast.shape[1])


def _take(factor: Factor, rows: Ints) -> Factor:
    if isinstance(factor, Category):
        return Category(factor.groups.take(rows), factor.contrast)
    return factor[:, rows]
