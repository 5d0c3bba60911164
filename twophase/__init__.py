"""Design and analysis of studies in which an expensive variable is measured on part of a cohort."""

from twophase import datasets
from twophase._migration import format_1 as _format_1  # noqa: F401 (registers its reader)
from twophase._storage.stored import restore
from twophase._support.warnings import (
    BatchWarning,
    BoundaryWarning,
    ConvergenceWarning,
    ExtrapolationWarning,
    IdentificationWarning,
    ImputationWarning,
    InfluenceWarning,
    MissingDataWarning,
    SeparationWarning,
    SieveWarning,
    TwoPhaseWarning,
    WeightWarning,
)
from twophase.descriptive.characteristics import BaselineTable, baseline_table
from twophase.descriptive.curves import SurvivalCurves, cumulative_incidence, kaplan_meier
from twophase.designs.adjusted.calibrated import Calibrated
from twophase.designs.adjusted.nonresponse import NonresponseAdjusted
from twophase.designs.base import Design, load_design
from twophase.designs.bernoulli import Bernoulli
from twophase.designs.case_cohort import CaseCohort
from twophase.designs.case_control import CaseControl
from twophase.designs.goodness_of_fit import GoodnessOfFit
from twophase.designs.nested.design import NestedCaseControl
from twophase.designs.nested.smoothed import SmoothedNestedCaseControl
from twophase.designs.published_model import PublishedModel
from twophase.designs.residual_extremes import ResidualExtremes
from twophase.designs.response_pattern import ResponsePattern
from twophase.designs.stratified import Stratified
from twophase.diagnostics.diagnosis import Diagnosis
from twophase.evaluation.added_value import AddedValue, added_value
from twophase.evaluation.calibration import CalibrationCurve, calibration
from twophase.evaluation.decision import DecisionCurve, decision_curve
from twophase.evaluation.evaluate import Evaluation, evaluate
from twophase.evaluation.measures import (
    brier_score,
    calibration_slope,
    concordance,
    integrated_brier_score,
)
from twophase.evaluation.results import Measure, Measures
from twophase.evaluation.roc import ROCCurve, roc
from twophase.missing.imputation.convergence import Convergence
from twophase.missing.imputation.model import MultipleImputation
from twophase.missing.imputation.results import PooledCoxPHResults, PooledResults
from twophase.missing.pooling.fits import PooledFits, pool
from twophase.missing.sieve.cox import SieveCoxPH, SieveCoxPHResults
from twophase.missing.sieve.glm import SieveGLM, SieveGLMResults
from twophase.models.conditional_logit.model import ConditionalLogit
from twophase.models.conditional_logit.results import ConditionalLogitResults
from twophase.models.cox.episodes import split_follow_up
from twophase.models.cox.model import CoxPH
from twophase.models.cox.results import CoxPHResults
from twophase.models.equations.function import EstimatingEquation
from twophase.models.equations.regression import RegressionModel, RegressionResults
from twophase.models.equations.results import EquationResults
from twophase.models.glm.model import GLM
from twophase.models.glm.results import GLMResults
from twophase.models.marginalized.model import MarginalizedTransition
from twophase.models.marginalized.results import MarginalizedTransitionResults
from twophase.models.results import Results
from twophase.models.wrapper import load_results
from twophase.planning.allocation import optimal_allocation
from twophase.planning.compare import compare_designs
from twophase.planning.comparison import DesignComparison
from twophase.planning.marker import AssumedMarker
from twophase.planning.pull_list import PullList, load_pull_list, pull_list
from twophase.planning.simulate import simulate
from twophase.planning.simulation import Simulation
from twophase.raking.rake import rake

__version__ = "0.1.0"

__all__ = [
    "GLM",
    "AddedValue",
    "AssumedMarker",
    "BaselineTable",
    "BatchWarning",
    "Bernoulli",
    "BoundaryWarning",
    "Calibrated",
    "CalibrationCurve",
    "CaseCohort",
    "CaseControl",
    "ConditionalLogit",
    "ConditionalLogitResults",
    "Convergence",
    "ConvergenceWarning",
    "CoxPH",
    "CoxPHResults",
    "DecisionCurve",
    "Design",
    "DesignComparison",
    "Diagnosis",
    "EquationResults",
    "EstimatingEquation",
    "Evaluation",
    "ExtrapolationWarning",
    "GLMResults",
    "GoodnessOfFit",
    "IdentificationWarning",
    "ImputationWarning",
    "InfluenceWarning",
    "MarginalizedTransition",
    "MarginalizedTransitionResults",
    "Measure",
    "Measures",
    "MissingDataWarning",
    "MultipleImputation",
    "NestedCaseControl",
    "NonresponseAdjusted",
    "PooledCoxPHResults",
    "PooledFits",
    "PooledResults",
    "PublishedModel",
    "PullList",
    "ROCCurve",
    "RegressionModel",
    "RegressionResults",
    "ResidualExtremes",
    "ResponsePattern",
    "Results",
    "SeparationWarning",
    "SieveCoxPH",
    "SieveCoxPHResults",
    "SieveGLM",
    "SieveGLMResults",
    "SieveWarning",
    "Simulation",
    "SmoothedNestedCaseControl",
    "Stratified",
    "SurvivalCurves",
    "TwoPhaseWarning",
    "WeightWarning",
    "added_value",
    "baseline_table",
    "brier_score",
    "calibration",
    "calibration_slope",
    "compare_designs",
    "concordance",
    "cumulative_incidence",
    "datasets",
    "decision_curve",
    "evaluate",
    "integrated_brier_score",
    "kaplan_meier",
    "load_design",
    "load_pull_list",
    "load_results",
    "optimal_allocation",
    "pool",
    "pull_list",
    "rake",
    "restore",
    "roc",
    "simulate",
    "split_follow_up",
]
