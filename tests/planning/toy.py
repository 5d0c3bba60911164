"""A study whose every figure is known: the mean of a normal sample."""

import pandas as pd


def normal_cohort(rng, mean=0.4, size=25):
    return pd.DataFrame({"y": rng.normal(mean, 1.0, size)})


def sample_mean(cohort, rng, size=25):
    y = cohort["y"].to_numpy()[:size]
    return pd.DataFrame({"estimate": [y.mean()], "se": [len(y) ** -0.5]}, index=["mu"])


def first_ten(cohort, rng):
    return sample_mean(cohort, rng, 10)


def sometimes_fails(cohort, rng):
    if rng.random() < 0.25:
        raise ArithmeticError("no luck")
    return sample_mean(cohort, rng)
