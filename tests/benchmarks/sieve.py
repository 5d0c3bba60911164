"""Sieve fits beside R's TwoPhaseReg. With --full, also the Cox fit that takes the peer minutes."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import twophase as tp
from tests.benchmarks.harness import best_time, peak_memory, report, run_r

DATA = Path(__file__).parents[1] / "sieve" / "data"
EFFECTS = tp.datasets.breast_cohort_effects(0.5)
BREAST = "Surv(time, event) ~ " + " + ".join(EFFECTS.index)


def peer(data, model, cheap):
    """Time one call of smle, with its default tolerance, on a histogram sieve of zbin."""
    bins = pd.get_dummies(data["zbin"], prefix="bin", dtype=float)
    outcome = 'Y = "time", Delta = "event"' if model == "coxph" else 'Y = "y"'
    script = f"""
        start <- cpu()
        fit <- smle({outcome}, X = "x", Z = c{tuple(cheap)}, Bspline_Z = c{tuple(bins)},
                    data = cohort, model = "{model}")
        answer(time = cpu() - start, params = unname(fit$coefficients[, 1]))"""
    return run_r(["TwoPhaseReg"], script, cohort=data.join(bins))


def compare(data, model, target, cheap=("z", "w"), with_peer=True):
    def fit(sieve):
        terms = " + ".join(["x", *cheap])
        options = {"expensive": "x", "sieve": sieve}
        if model == "coxph":
            return tp.SieveCoxPH.from_formula(f"Surv(time, event) ~ {terms}", data, **options).fit()
        family = "binomial" if model == "logistic" else "gaussian"
        return tp.SieveGLM.from_formula(f"y ~ {terms}", data, family=family, **options).fit()

    theirs = peer(data, model, cheap) if with_peer else None
    if theirs:
        assert_allclose(fit("C(zbin)").params, theirs["params"], atol=0.01)
    work = f"sieve {model}, N = {len(data):,}, n = {data['x'].count():,}"
    for name, sieve in (("the peer's bins", "C(zbin)"), ("default sieve", None)):
        ours = best_time(lambda sieve=sieve: fit(sieve).bse, budget=1)
        if with_peer:
            report(f"{work}, {name}", ours, "TwoPhaseReg", theirs and theirs["time"], target)
        else:
            print(f"{f'{work}, {name}':<58} {ours * 1e3:>9.2f} ms   the peer runs with --full")
    return theirs and theirs["time"]


def breast(size, measured):
    """Half of the sample are cases."""
    data = tp.datasets.breast_cohort(size, 0.5, rng=size)
    sizes = {0: measured // 2, 1: measured // 2}
    sampled = tp.Stratified.draw(data, sizes, "event", rng=1).sampled
    return data.assign(marker=data["marker"].where(sampled), sampled=sampled)


def large(small_peer_time):
    data = breast(100_000, 5000)
    data["bins"] = pd.qcut(data["age"], 40, labels=False)
    for name, sieve in (
        ("default sieve", None),
        ("40 bins", "C(bins)"),
        ("splines", "bs(age, df=8)"),
    ):

        def run(sieve=sieve):
            design = tp.Stratified(data, "sampled", "event", id="id")
            model = tp.SieveCoxPH.from_formula(
                BREAST, data, design, expensive="marker", sieve=sieve
            )
            return model.fit().bse

        work = f"sieve coxph, N = 100,000, n = 5,000, {name}"
        report(work, best_time(run), "TwoPhaseReg at N = 500", small_peer_time, 1)
        print(f"    peak memory: {peak_memory(run) / 1e6:,.0f} MB (limit 1,000)", flush=True)


if __name__ == "__main__":
    at_500 = compare(pd.read_csv(DATA / "sieve_cox.csv"), "coxph", 200)
    compare(pd.read_csv(DATA / "sieve_logistic.csv"), "logistic", 100)
    compare(pd.read_csv(DATA / "sieve_linear.csv"), "linear", 100)
    large(at_500)
    middle = breast(2000, 400).rename(columns={"marker": "x"})
    middle["zbin"] = np.asarray(pd.qcut(middle["age"], 5, labels=False))
    compare(middle, "coxph", 5000, EFFECTS.index.drop("marker"), with_peer="--full" in sys.argv)
