"""The Wilms tumour cohort, and generators of simulated cohorts."""

from twophase.datasets.breast import breast_cohort, breast_cohort_effects, breast_cohort_risk
from twophase.datasets.lung import LUNG_FORMULA, LUNG_PARAMS, lung_cohort
from twophase.datasets.wilms_study import wilms

__all__ = [
    "LUNG_FORMULA",
    "LUNG_PARAMS",
    "breast_cohort",
    "breast_cohort_effects",
    "breast_cohort_risk",
    "lung_cohort",
    "wilms",
]
