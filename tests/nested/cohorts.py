"""Small cohorts with ties and delayed entry, and the definitions written out pair by pair."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import twophase as tp

DATA = Path(__file__).parent / "data"
REFERENCE = json.loads((DATA / "reference.json").read_text())
RULES = {
    "plain": {},
    "entry": {"entry": "entry"},
    "matched": {"entry": "entry", "match": ["sex", "site"]},
    "caliper": {"entry": "entry", "match": "sex", "caliper": {"bmi": 2}},
    "calipers": {"caliper": {"bmi": 3, "z": 1.0, "entry": 2}},
    "counter-matched": {"entry": "entry", "match": "sex", "counter_match": "high"},
}


def cohort(size=300, seed=0, rate=0.03):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=size), rng.normal(size=size).round(1)
    entry = rng.uniform(0, 4, size).round(1) * (rng.random(size) < 0.6)
    onset = rng.exponential(np.exp(-0.6 * x - 0.3 * z) / rate)
    death, censoring = rng.exponential(np.exp(-0.4 * x) / rate), rng.uniform(1, 10, size)
    first = np.argmin([onset, death, censoring], axis=0)
    return pd.DataFrame(
        {
            "id": 100 + np.arange(size),
            "entry": entry,
            "time": (entry + 0.1 + np.min([onset, death, censoring], axis=0)).round(1),
            "event": 1 * (first == 0),
            "death": 1 * (first == 1),
            "sex": rng.choice(["f", "m"], size),
            "site": rng.integers(3, size=size),
            "bmi": rng.normal(25, 3, size).round(1),
            "high": x + rng.normal(size=size) > 0.8,
            "x": x,
            "z": z,
        }
    )


def pools(data, controls, entry=None, match=(), caliper=None, counter_match=None):
    """Return who is eligible for each pool (pools by subjects), and how many each gives."""
    levels = data[counter_match].to_numpy() if counter_match else np.zeros(len(data))
    distinct, eligible, wanted = np.unique(levels), [], []
    column = {name: values.to_numpy() for name, values in data.items()}
    for case in np.flatnonzero(data["event"]):
        time = column["time"][case]
        ok = (column["time"] >= time) & (np.arange(len(data)) != case)
        if entry:
            ok &= column[entry] < time
        for name in np.atleast_1d(match):
            ok &= column[name] == column[name][case]
        for name, width in (caliper or {}).items():
            ok &= np.abs(column[name] - column[name][case]).round(6) <= width
        for level in distinct:
            eligible.append(ok & (levels == level))
            wanted.append((controls + 1) // len(distinct) - (level == levels[case]))
    eligible = np.array(eligible)
    return eligible, np.minimum(wanted, eligible.sum(axis=1))


def probabilities(data, eligible, drawn):
    shares = drawn / np.maximum(eligible.sum(axis=1), 1)
    return np.where(data["event"], 1, 1 - (1 - eligible * shares[:, None]).prod(axis=0))


def pairwise_variance(data, eligible, drawn, sampled, influence):
    """Samuelsen's phase-two variance, from the exact joint probability of every pair."""
    inclusion = probabilities(data, eligible, drawn)
    kept = sampled & (inclusion < 1)
    p, weighted = inclusion[kept], influence[kept] / inclusion[kept, None]
    n, inside = eligible.sum(axis=1), 1.0 * eligible[:, kept]
    with np.errstate(all="ignore"):
        ratio = (1 - drawn / (n - 1)) / (1 - drawn / n)
    logs = np.log(np.clip(np.nan_to_num(ratio, nan=1.0), 1e-300, 1))
    covariance = np.outer(1 - p, 1 - p) * np.expm1((inside.T * logs) @ inside)
    joint = np.outer(p, p) + covariance
    np.fill_diagonal(covariance, p * (1 - p))
    np.fill_diagonal(joint, p)
    return weighted.T @ (covariance / joint) @ weighted


def split_rows(data):
    """Cut each subject's follow-up in two."""
    middle = (data["entry"] + data["time"]) / 2
    early = data.assign(time=middle, event=0, death=0)
    return pd.concat([data.assign(entry=middle), early], ignore_index=True)


def draw(data, rng=1, **options):
    return tp.NestedCaseControl.draw(data, "time", "event", id="id", rng=rng, **options)


def declare(data, **options):
    return tp.NestedCaseControl(data, "time", "event", id="id", **options)


CONTROL_RULES = {
    "once": {"reuse": False},
    "non-cases": {"future_cases": False},
    "both": {"reuse": False, "future_cases": False},
}


def common_outcome(rng, size=2000, effect=0.9, rate=0.0197, skewed=False, staggered=False):
    """Return a cohort with about 410 cases in 2,000. With x and z at 0 the risk by 10 is 0.179."""
    rng = np.random.default_rng(rng)
    x, z = rng.normal(size=size), rng.integers(2, size=size) - 0.5
    # Those who enter late have higher markers, and are the likelier to be unused.
    entry = np.clip(2 + 2 * x + rng.normal(size=size), 0, 8) * staggered
    if skewed:
        x = np.exp(0.75 * x) - 1
    onset = entry + rng.exponential(np.exp(-effect * x - 0.3 * z) / rate)
    end = np.minimum(entry + rng.exponential(45, size), 10)
    return pd.DataFrame(
        {
            "id": np.arange(size),
            "entry": entry,
            "time": np.minimum(onset, end),
            "event": 1 * (onset < end),
            "age": rng.uniform(50, 60, size),
            "x": x,
            "z": z,
        }
    )
