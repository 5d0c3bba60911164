"""Format 1, which held each object's attributes under its class's name, read as format 2.

Format 1 has no baseline hazards. A sieve fit's comes from fitting again, and a bootstrap's from its
seed, when they are first needed. So whoever changes the default sieve, or how replicates are drawn,
must keep the earlier way here; the archive's tests fail otherwise.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from twophase._inputs.own_code import OwnCode, is_own_code
from twophase._inputs.rows import Rows
from twophase._migration.formula_states import migrated
from twophase._storage.stored import (
    CLASSES,
    USERS_CLASSES,
    Decoder,
    Stored,
    attributes_of,
    build,
    users_class,
)
from twophase.missing.imputation.results import PooledResults
from twophase.missing.imputation.variables import SHAPES
from twophase.models.base import Model

State = dict[str, Any]
_TAGS = {
    "Groups": "groups",
    "Subjects": "subjects",
    "FollowUp": "follow-up",
    "Formula": "formula",
    "Terms": "terms",
    "Cohort": "cohort",
    "RepeatedResponses": "cohort with visits",
    "Design": "design",
    "Bernoulli": "Bernoulli design",
    "Stratified": "stratified design",
    "CaseControl": "case-control design",
    "CaseCohort": "case-cohort design",
    "GoodnessOfFit": "goodness-of-fit design",
    "ResidualExtremes": "extreme-residual design",
    "ResponsePattern": "response-pattern design",
    "Caliper": "caliper",
    "MatchingRules": "matching rules",
    "SampledRiskSets": "risk sets",
    "NestedCaseControl": "nested design",
    "SmoothedNestedCaseControl": "smoothed nested design",
    "Calibrated": "calibrated design",
    "ResponseStrata": "response strata",
    "ResponseModel": "response model",
    "NonresponseAdjusted": "nonresponse design",
    "TrainingWeights": "training design",
    "Sample": "sample",
    "Model": "model",
    "GLMFamily": "family",
    "GLM": "GLM",
    "CoxPH": "Cox model",
    "TimeScale": "time scale",
    "LabelledSets": "labelled sets",
    "DesignSets": "design's sets",
    "OtherAliquots": "other aliquots",
    "ConditionalLogit": "conditional logit",
    "VisitOrder": "visits",
    "MarginalizedTransition": "marginalized model",
    "Members": "sieve members",
    "SplitColumns": "sieve columns",
    "Conditions": "sieve conditions",
    "SieveCoxPH": "sieve Cox model",
    "SieveGLM": "sieve GLM",
    "ImputedVariable": "imputed variable",
    "ImputedCohort": "imputed cohort",
    "ImputationPredictors": "imputation predictors",
    "MultipleImputation": "imputation model",
    "Bootstrap": "bootstrap",
    "Degrees": "degrees of freedom",
    "Baseline": "baseline hazard",
    "Pooled": "pooled estimates",
    "ResultsWrapper": "labelled fit",
    "Results": "fit",
    "GLMResults": "GLM fit",
    "CoxPHResults": "Cox fit",
    "ConditionalLogitResults": "conditional logit fit",
    "MarginalizedTransitionResults": "marginalized fit",
    "SieveGLMResults": "sieve GLM fit",
    "SieveCoxPHResults": "sieve Cox fit",
    "PooledResults": "pooled fit",
    "PooledCoxPHResults": "pooled Cox fit",
    "MeasureHeading": "heading",
    "Measure": "measure",
    "Measures": "measures",
    "EvaluatedStudy": "evaluated study",
    "EvaluatedPredictions": "predictions",
    "Evaluation": "evaluation",
    "AddedTermsTest": "test of added terms",
    "AddedValue": "added value",
    "ROCCurve": "ROC curve",
    "CalibrationCurve": "calibration curve",
    "DecisionCurve": "decision curve",
    "SurvivalCurves": "survival curves",
    "BaselineTable": "baseline table",
    "PullList": "pull list",
    "Simulation": "simulation",
    "DesignComparison": "comparison of designs",
}
_RENAMED = {
    "_sample": "sample",
    "_use_t": "use_t",
    "_results": "fit",
    "_published": "published_variance",
    "bse": "se",
    "given_design": "design",
    "kept_baseline": "baseline",
    "kept_degrees": "degrees",
    "kept_facts": "facts",
    "kept_moments": "moments",
    "kept_terms": "term_tests",
    "kind": "family",
    "problem_rows": "problems",
    "suspects": "outcome_dependent",
}
_UNUSED = ("normalized_cov_params", "df_resid_inference", "scale", "witnesses")
# What a record that lacks these fields meant.
_DEFAULTS: State = {
    "aliquot_notes": (),
    "bias_step": 0.0,
    "convergence": None,
    "corrected": False,
    "df": np.inf,
    "failed_aliquots": 0,
    "is_ordered": False,
    "future_cases": True,
    "is_declared": False,  # its notes have what a scan of every column found
    "other_aliquots": None,
    "own_sandwich": False,
    "r_style": False,
    "reuse": True,
    "shortfall": 0,
    "term_degrees": None,
    "time_scale": None,
    "working_residual": None,
}


def _module(name: str) -> Any:
    with suppress(ImportError):
        return importlib.import_module(name)
    return OwnCode(name, name)


class Format1(Decoder, version=1):
    """Reads format 1."""

    record_key = "class"
    builders: ClassVar[dict[str, Callable[..., Any]]] = Decoder.builders | {
        "inferred": lambda items: pd.array(pd.Series(items) if _too_large(items) else items),
        "text": Decoder.builders["values"],
        "module": _module,
    }

    def read_record(self, node: dict[str, Any]) -> Stored:
        """Build one object."""
        name = node["class"]
        if name in _TAGS:
            cls = CLASSES[_TAGS[name]]
        else:
            paths = [path for path, own in USERS_CLASSES.items() if own.__name__ == name]
            cls = users_class(paths[-1] if paths else name)
        known, state = attributes_of(cls), {}
        for key, item in node["state"].items():
            state[_RENAMED[key] if _RENAMED.get(key) in known else key] = self.decode(item)
        state = {key: item for key, item in _DEFAULTS.items() if key in known} | state
        if cls._tag in _STEPS:
            _STEPS[cls._tag](state)
        fields = {key: item for key, item in state.items() if key in known}
        further = {key: item for key, item in state.items() if key not in (*known, *_UNUSED)}
        instance = build(cls, cls._tag, fields, further)
        if isinstance(instance, Model):
            _check_own_code(instance)
        if isinstance(instance, PooledResults) and "facts" not in fields:
            _describe_normal_imputation(instance)
        return instance


def _too_large(items: list[Any]) -> bool:
    return any(type(item) is int and item >= 2**63 for item in items)


def _formula(state: State) -> None:
    state["checks"] = {}


def _terms(state: State) -> None:
    if "dropped" not in state:
        states = migrated(state["formula"].parsed.factors, state["states"])
        state.update(states=states, dropped={}, absorbed=[], notes=[])


def _cox_model(state: State) -> None:
    if not state["own_sandwich"]:
        state["published_variance"] = state["estimator"] != "ipw"
    if state["estimator"] in ("self-prentice", "borgan-i") and state["ties"] == "efron":
        # The argument was ignored.
        state.update(ties="breslow", options=state["options"] and state["options"] | {"ties": None})


_STEPS = {"formula": _formula, "terms": _terms, "Cox model": _cox_model}


def _check_own_code(model: Model) -> None:
    """Set aside the user's functions, which pickle found by name, unless they give the fitted columns."""
    terms = model.terms
    if terms is None or model.frame is None:
        return
    formula = terms.formula
    own = {name: value for name, value in formula.context.items() if is_own_code(value)}
    if not own:
        return
    rows, exog = model.sample.rows, model.exog
    complete = np.isfinite(exog).all(axis=1)
    fitted = Rows(model.frame, rows[complete])
    with suppress(ValueError):
        found = model.covariates_of(fitted, extrapolate=True)
        same = np.allclose(found.exog, exog[complete], rtol=1e-9, atol=1e-12)
        if found.offset is not None and model.offset is not None:
            same &= np.allclose(found.offset, model.offset[complete])
        if same:
            formula.record_checks(fitted, terms.states)
            return
    formula.context.update({name: OwnCode.of(name, value) for name, value in own.items()})


def _describe_normal_imputation(fit: PooledResults) -> None:
    """Keep the summary true of imputations that were drawn from normal regressions."""
    facts, model = fit.facts, fit.model
    for own in model.cohort.variables:
        key = f"Imputed, {own.name}"
        counts = facts[key].removeprefix(own.shape).partition(", taken as")[0]
        facts[key] = SHAPES.get(own.scale, own.shape) + counts
    facts["Imputed from"] = ", ".join(["the outcome", *model.predictors.names])
