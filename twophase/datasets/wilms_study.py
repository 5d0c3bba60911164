"""The National Wilms Tumor Study cohort."""

from __future__ import annotations

from importlib.resources import files

import pandas as pd


def wilms() -> pd.DataFrame:
    """Return the 4,028 children of the third and fourth National Wilms Tumor Studies.

    The expensive variable is the histology read by a central laboratory. It is known for everyone
    here, so a two-phase analysis can be set beside the full cohort's.

    Returns
    -------
    DataFrame
        ================= =====================================================
        id                the child's number in the study
        time              days to relapse, or to the end of follow-up
        event             1 for a relapse
        unfavorable       1 for unfavourable histology at the central laboratory
        local_unfavorable 1 for unfavourable histology at the local hospital
        stage             stage of disease, 1 to 4
        advanced          1 for stage 3 or 4
        age               age at diagnosis, in years, to four decimals
        study             3 or 4
        subcohort         1 for the random subcohort of 668
        ================= =====================================================

    Notes
    -----
    The data is the National Wilms Tumor Study Group's, as analysed by Breslow and Chatterjee
    (1999, Applied Statistics 48, 457-468) and distributed as ``nwtco`` in R's survival package.
    """
    with files("twophase.datasets").joinpath("wilms.csv").open("rb") as file:
        cohort = pd.read_csv(file)
    cohort.insert(6, "advanced", (cohort["stage"] >= 3).astype("int64"))
    cohort.insert(7, "age", (cohort.pop("age_months") / 12).round(4))
    return cohort
