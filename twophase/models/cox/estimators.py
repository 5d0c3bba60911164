"""The estimators of a Cox model by name, and the designs that each can use."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from twophase.designs.stratified import Stratified
from twophase.models.cox import case_cohort
from twophase.models.cox.data import CoxData
from twophase.models.cox.own_weights import OwnWeighting
from twophase.models.cox.weighting import Weighting

ESTIMATORS = {
    "weighted": "weighted, with small-sample corrections",
    "ipw": "inverse probability weighting",
    "prentice": "Prentice",
    "self-prentice": "Self-Prentice",
    "lin-ying": "Lin-Ying",
    "barlow": "Barlow",
    "borgan-i": "Borgan I",
    "borgan-ii": "Borgan II",
    "borgan-iii": "Borgan III",
}
_IF_STRATIFIED = {"prentice": "borgan-iii", "self-prentice": "borgan-i", "lin-ying": "borgan-ii"}


def choose_weighting(model: CoxData, *arguments: Any) -> Weighting:
    """Return a model's weighting; ``arguments`` are those of ``Weighting`` after the sample."""
    estimator, sample = model.estimator, model.sample
    if model.is_corrected:
        return OwnWeighting(model.follow_up, model.strata, sample, *arguments)
    if estimator in ("weighted", "ipw"):
        return Weighting(sample, *arguments)
    who, design = f"estimator={estimator!r}", sample.design
    if design is None:
        raise ValueError(f"{who} needs a CaseCohort design; with no design, leave it out.")
    is_case = np.bincount(sample.subjects[model.status], minlength=sample.count) > 0
    found = design.require_subcohort(
        who, sample.present, is_case[sample.present], failed_assays=estimator == "prentice"
    )
    subcohort = cast(Stratified, found)
    whole = design is design.unadjusted
    if len(subcohort.cells) > 1 and estimator in _IF_STRATIFIED:
        advice = f"Use estimator='weighted'{f' or {_IF_STRATIFIED[estimator]!r}' * whole}."
        if estimator != "prentice":
            raise ValueError(f"{who} is for a subcohort that is not stratified. {advice}")
        strata = None if model.strata is None else model.strata.codes
        if not case_cohort.within_sampling_strata(
            subcohort, design.sample[sample.subjects], strata
        ):
            raise ValueError(
                f"The subcohort is stratified by {', '.join(subcohort.cells.names)}, so {who} needs "
                f"strata() or a subset= that keeps those strata apart. {advice}"
            )
    kind = _named_weighting(model, published=whole and model.strata is None)
    return kind(subcohort, estimator.startswith("borgan"), sample, *arguments)


def _named_weighting(model: CoxData, published: bool) -> type[case_cohort.CaseCohortWeighting]:
    """Return the estimator's class; ``published`` says whether its published variance holds."""
    match model.estimator:
        case "prentice" if not model.own_sandwich:
            return case_cohort.PrenticeWeighting
        case "prentice" if published:
            return case_cohort.PublishedPrenticeWeighting
        case "prentice":
            return case_cohort.JoiningWeighting
        case "borgan-iii" if published:
            return case_cohort.PublishedSwappingWeighting
        case "borgan-iii":
            return case_cohort.SwappingWeighting
        case "barlow":
            return case_cohort.BarlowWeighting
        case "self-prentice" | "borgan-i":
            return case_cohort.SubcohortWeighting
    return case_cohort.CaseCohortWeighting
