"""What one model or marker adds to another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from twophase._inputs.columns import Column
from twophase._support.messages import check_choice
from twophase._support.parallel import Seed, check_replicates
from twophase._support.report import format_number, format_pvalue
from twophase.designs.base import Design
from twophase.evaluation.arguments import as_risk, as_score, read_rates, read_shares, read_study
from twophase.evaluation.comparison import Comparison, Resampling
from twophase.evaluation.completed import completed_columns, pooled_measures
from twophase.evaluation.cross_validation import Folds, cross_validate
from twophase.evaluation.evaluate import CENSORING_NOTE, strata_note, validation
from twophase.evaluation.fits import Predictor, given_own_data, read_fit, unwrap
from twophase.evaluation.nesting import AddedTermsTest, added_terms_test, same_values
from twophase.evaluation.predictions import EvaluatedPredictions, ranking_time, read_fit_times
from twophase.evaluation.results import Measure, MeasureHeading, Measures
from twophase.evaluation.study import EvaluatedStudy
from twophase.models.base import REPLICATES
from twophase.models.results import Results
from twophase.models.wrapper import ResultsWrapper
from twophase.protocols.risk_model import is_fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = ("Base", "Extended")
_RELY_ON_FIT = ("idi", "nri")  # their errors are much too small if the risks are taken as fixed


class AddedValue(Measures, tag="added value"):
    """Differences, extended less base. ``added["auc"]`` is one, by its label in the summary.

    Attributes
    ----------
    test : for nested models, the valid test that the added terms add nothing, with ``statistic``,
        ``df`` and ``pvalue``; otherwise None.
    """

    title = "Added value: extended less base"

    def __init__(
        self,
        measures: list[Measure],
        heading: MeasureHeading,
        levels: list[list[float]],
        test: AddedTermsTest | None,
        study: EvaluatedStudy,
        pair: list[EvaluatedPredictions],
    ) -> None:
        super().__init__(measures, heading)
        self.levels, self.test, self.study, self.pair = levels, test, study, pair

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``base``, ``extended``, and their difference's ``estimate``, ``se``, ``lower``, ``upper``.

        There is a ``pvalue`` too, except for nested models, where it would not be valid.
        """
        table = super().to_frame(alpha)
        table = pd.DataFrame(self.levels, table.index, ["base", "extended"]).join(table)
        if self.test is None:
            degrees = [measure.df for measure in self.measures.values()]
            table["pvalue"] = 2 * stdtr(degrees, -(table["estimate"] / table["se"]).abs())
        return table

    def plot_roc(self, at: float | None = None, ax: Axes | None = None) -> Axes:
        """Draw both ROC curves, at one of the times if there were several."""
        base, extended = (each.roc(self.study, at) for each in self.pair)
        return extended.plot(base.plot(ax))

    def plot_decision_curves(
        self,
        at: float | None = None,
        ax: Axes | None = None,
        *,
        thresholds: Sequence[float] | None = None,
    ) -> Axes:
        """Draw both decision curves, at one of the times if there were several."""
        extended = self.pair[1].decision_curve(self.study, at, thresholds)
        base = self.pair[0].decision_curve(self.study, at, extended.thresholds)
        return extended.plot(base.plot(ax))


def added_value(
    base: ResultsWrapper | Column,
    extended: ResultsWrapper | Column,
    times: float | Sequence[float] | None = None,
    *,
    cv: int | None = None,
    fpr: float | Sequence[float] | None = None,
    thresholds: float | Sequence[float] | None = None,
    categories: Sequence[float] | None = None,
    method: str = "influence",
    replicates: int | None = None,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    start: float | None = None,
    censoring: str = "km",
    data: pd.DataFrame | None = None,
    design: Design | None = None,
    outcome: Column | None = None,
    time: Column | None = None,
    event: Column | None = None,
    entry: Column | None = None,
    are_risks: bool = False,
    id: Column | None = None,
    subset: Column | None = None,
) -> AddedValue:
    """Estimate how much better one model, or marker, predicts than another in the whole cohort.

    Parameters
    ----------
    base, extended : results, or str or Series
        Two fits to the same rows under the same design, or two columns of ``data``.
    times, cv, fpr, start, censoring
        As in ``evaluate``. Both models have the same folds.
    thresholds : float or list of float, optional
        The risks at which to compare net benefit. The default is the cohort's overall risk.
    categories : list of float, optional
        The cuts between the NRI's categories of risk. Without them, any change of risk counts.
    method : {"influence", "bootstrap"}
        How the standard errors are found. Influence values allow for the fitting of the models in
        the Brier score, IDI and NRI. The bootstrap resamples the cohort, recomputes the weights,
        and refits both models, which must be ``CoxPH`` or ``GLM``.
    replicates, rng, n_jobs, progress
        The bootstrap's size (500 by default), its seed (or that of the folds), the number of joblib
        workers, and whether to show a bar (by default, once it has run for a second).
    data, design, id, subset
        The data that two columns are in, or other data to compare two fits on.
    outcome, time, event, entry
        The outcome that two columns predict, as in ``brier_score``.
    are_risks : bool
        Whether the two columns are probabilities of the event, by the one time in ``times``.
        Otherwise only their discrimination is compared.

    Returns
    -------
    AddedValue
        The summary says which test is valid for "the marker adds nothing".
    """
    check_choice("method", method, ("influence", "bootstrap"))
    if method != "bootstrap" and (replicates is not None or n_jobs is not None or progress):
        raise ValueError("replicates=, n_jobs= and progress= are for method='bootstrap'.")
    count = check_replicates("replicates", REPLICATES if replicates is None else replicates)
    are_fits = [is_fit(each) for each in (base, extended)]
    if all(are_fits) and id is None and subset is None:
        own = [given_own_data(unwrap(each), censoring, data, design) for each in (base, extended)]
        if any(own):
            base, extended, data, design = own[0] or base, own[1] or extended, None, None
    if cv is not None and (data is not None or method == "bootstrap"):
        raise ValueError("cv= is for two fits on their own data, with method='influence'.")
    bootstrap = (count, rng, n_jobs, progress) if method == "bootstrap" else None
    request = _Request(thresholds, fpr, categories, bootstrap, data is not None)
    if any(are_fits):
        if are_risks or not all(spec is None for spec in (outcome, time, event, entry)):
            raise ValueError("outcome=, time=, event=, entry= and are_risks= are for two columns.")
        if data is None and not (design is None and id is None and subset is None):
            raise ValueError("design=, id= and subset= describe other data: give data= too.")
        fits, each, folds = (unwrap(base, "base"), unwrap(extended, "extended")), [], None
        facts = {n: f.model.formula or f.model.title for n, f in zip(_NAMES, fits, strict=True)}
        facts |= validation(cv, data is None)
        for filled in completed_columns(*fits) if data is None else [{}]:
            study, whole = _read_fits(*fits, start, censoring, data, design, id, subset, filled)
            wanted = read_fit_times(study, times)
            if cv is not None:
                folds = folds or Folds.draw(study, fits[1].model, cv, rng)
            pair = _predict(study, whole, wanted, folds, own_data=data is None)
            each.append(
                request.compare(study, pair, wanted, facts, whole if data is None else None)
            )
        levels = np.mean([own.levels for own in each], axis=0).tolist()
        return pooled_measures(each)._replace(levels=levels)
    if data is None:
        raise TypeError("base and extended must be two fits, or two columns of data=.")
    study, columns = read_study(
        data,
        [("base", base), ("extended", extended)],
        design,
        outcome=outcome,
        time=time,
        event=event,
        entry=entry,
        start=start,
        censoring=censoring,
        id=id,
        subset=subset,
    )
    wanted = [study.read_time(times, "times")] if are_risks else read_fit_times(study, times)
    pair = [_of_column(study, column, wanted, are_risks) for column in columns]
    facts = {name: each.name for name, each in zip(_NAMES, pair, strict=True)}
    return request.compare(study, pair, wanted, facts, None)


@dataclass(frozen=True)
class _Request:
    """What was asked for. ``bootstrap`` has the replicates, ``rng``, ``n_jobs`` and ``progress``."""

    thresholds: Any
    fpr: Any
    categories: Any
    bootstrap: tuple[int, Seed, int | None, bool | None] | None
    is_external: bool

    def compare(
        self,
        study: EvaluatedStudy,
        pair: list[EvaluatedPredictions],
        wanted: list[float | None],
        facts: dict[str, str],
        fitted: list[Predictor] | None,
    ) -> AddedValue:
        """Compare two sets of predictions. ``fitted`` are their models, if fitted to this study."""
        thresholds, categories = self.thresholds, self.categories
        test = added_terms_test(*fitted) if fitted else None
        if not pair[0].risks and not (thresholds is None and categories is None):
            raise ValueError(
                "thresholds= and categories= need risks: times= for survival fits, or are_risks=True."
            )
        comparison = Comparison.choose(
            study,
            wanted,
            None if thresholds is None else read_shares(thresholds, "thresholds"),
            read_rates(self.fpr, wanted),
            None if categories is None else read_shares(categories, "categories"),
        )
        changes = comparison.changes(study, pair, fitted)
        measures = [study.measure(name, change.difference) for name, change in changes.items()]
        notes = _notes(study, comparison, pair, test, self.is_external)
        if self.bootstrap is not None:
            _require_refits(fitted or [])
            errors = Resampling(study, comparison, pair, fitted).errors(*self.bootstrap)
            measures = [replace(m, bse=float(se)) for m, se in zip(measures, errors, strict=True)]
            refitted = ", models refitted" if fitted else ""
            facts["Variance"] = f"bootstrap, {self.bootstrap[0]:,} replicates{refitted}"
        else:
            facts["Variance"] = "influence functions"
            if fitted and pair[0].risks and not all(each.has_influence for each in fitted):
                measures = [
                    replace(m, bse=np.nan) if m.name.startswith(_RELY_ON_FIT) else m
                    for m in measures
                ]
                notes.append(
                    "The errors of the IDI and NRI are withheld, since they depend on how these models "
                    "were estimated. Weighted CoxPH and GLM fits with finite estimates have them."
                )
        if test is not None and test.df:
            result = f"{test.distribution} = {format_number(test.statistic)} on {test.df} df"
            facts["Adds nothing?"] = f"Wald {result}, p-value {format_pvalue(test.pvalue)}"
        levels = [[change.base, change.extended] for change in changes.values()]
        return AddedValue(measures, study.heading(facts, *notes), levels, test, study, pair)


def _read_fits(
    base: Results, extended: Results, *where: Any
) -> tuple[EvaluatedStudy, list[Predictor]]:
    first, old = read_fit(base, *where)
    second, new = read_fit(extended, *where)
    ours, theirs = first.sample, second.sample
    if (ours.design is None) != (theirs.design is None) or (
        ours.design is not None and not same_values(ours.weights, theirs.weights)
    ):
        raise ValueError(
            "The two fits have different designs. Fit both with the same design=, even if the base "
            "model's covariates are known for everyone; after rake, that is the raked fit's design."
        )
    if not (
        same_values(ours.rows, theirs.rows)
        and ours.ids[ours.subjects].equals(theirs.ids[theirs.subjects])
    ):
        raise ValueError(
            f"The two fits analyse different rows ({len(ours.rows):,} and {len(theirs.rows):,}), "
            "or the same in another order. Fit both to one frame, with the same subset=."
        )
    outcomes = [
        (
            each.event,
            each.follow_up and each.follow_up.exit,
            each.follow_up and each.follow_up.entry,
        )
        for each in (first, second)
    ]
    if not all(map(same_values, *outcomes)):
        raise ValueError(
            f"The two fits have different outcomes: {first.outcome} and {second.outcome}."
        )
    second.notes.extend(first.notes)
    return second, [old, new]


def _predict(
    study: EvaluatedStudy,
    whole: list[Predictor],
    times: list[float | None],
    folds: Folds | None,
    own_data: bool,
) -> list[EvaluatedPredictions]:
    predictors = [each.risks for each in whole]
    if study.follow_up is not None and times:
        for each in whole:
            study.notes.extend(each.risks.check_period(ranking_time(study, times)))
    if folds is not None:
        predictors = [cross_validate(study, each, folds) for each in whole]
    return [
        EvaluatedPredictions.of_fit(name, study, predictor, times, own_data and folds is None)
        for name, predictor in zip(_NAMES, predictors, strict=True)
    ]


def _of_column(
    study: EvaluatedStudy, column: pd.Series, times: list[float | None], are_risks: bool
) -> EvaluatedPredictions:
    score = as_risk(column, study) if are_risks else as_score(column)
    if times:
        study.require_one_prediction(score, repr(column.name))
    by_time = dict.fromkeys(times, score)
    return EvaluatedPredictions(
        str(column.name), score, score, by_time, by_time if are_risks else {}
    )


def _require_refits(fitted: list[Predictor]) -> None:
    for each in fitted:
        if not each.results.model.is_weighted:
            raise ValueError(
                f"method='bootstrap' cannot refit this model ({each.results.model.title}). Use "
                "method='influence', with or without cv=."
            )


def _notes(
    study: EvaluatedStudy,
    comparison: Comparison,
    pair: list[EvaluatedPredictions],
    test: AddedTermsTest | None,
    fixed: bool,
) -> list[str]:
    if test is not None and test.df:
        notes = [
            "The valid test of 'the marker adds nothing' is the Wald test above, of the added "
            "coefficients. If it adds nothing the differences are not normally distributed, so they "
            "have no p-values, and their intervals hold only for a marker that clearly has an effect."
        ]
    elif test is not None:
        notes = ["The two models have the same terms, so there is no added marker to test."]
    elif fixed:
        notes = [
            "Each p-value tests that the two perform equally, and is valid if neither was fitted to "
            "these data. For 'the marker adds nothing', fit a model with both and use its Wald test."
        ]
    else:
        notes = [
            "The models are not nested. Each p-value tests that they perform equally, and is valid "
            "if each has an effect that the other lacks. For 'the marker adds nothing', use the "
            "Wald test of its coefficients in a model that has both."
        ]
    if pair[0].on_own_data:
        notes.append("Both were fitted to these data, which favours the larger; cv= removes that.")
    if pair[0].risks:
        cuts = comparison.categories
        kind = (
            "is category-free" if cuts is None else f"cuts at {', '.join(f'{c:g}' for c in cuts)}"
        )
        notes.append(f"A better model has a lower Brier score. The NRI {kind}.")
    if any(each.strata is not None for each in pair):
        notes.append(strata_note(study, list(comparison.thresholds)))
    if study.censoring is not None:
        notes.append(CENSORING_NOTE)
    return notes
