"""How every feature's time and memory grow from a usual cohort to one ten times as large.

The inputs are awkward on purpose: string ids, times in whole days, delayed entry, 1,000 strata, 50
covariates, calipers, 30 visits and 10,000 prediction profiles. Words on the command line choose
the rows whose names contain one of them.
"""

import compileall
import io
import subprocess
import sys
import tempfile
import warnings
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import twophase as tp
from tests.benchmarks.harness import best_time, peak_memory

USUAL = 20_000
MOST_TIME, MOST_MEMORY = 25, 12
WIDE = [f"v{number}" for number in range(50)]
TERMS = "x + z + C(site)"
PLAIN, DELAYED = f"Surv(time, event) ~ {TERMS}", f"Surv(entry, time, event) ~ {TERMS}"
TIMES = [1000, 2000, 3000]
REPEATED = "y ~ x * within(w) + between(w) + visit"


class Study:
    """A cohort, and the designs and fits that the timed calls start from."""

    def __init__(self, size):
        rng = np.random.default_rng(size)
        z = rng.normal(size=size)
        x = 0.4 * z + rng.normal(size=size)
        entry = rng.integers(0, 500, size)
        failure, other = entry + np.ceil(rng.exponential(size=(2, size)) * 60_000)
        failure = entry + np.ceil((failure - entry) * np.exp(-0.4 * x - 0.3 * z))
        time = np.minimum.reduce([failure, other, rng.integers(2500, 4000, size)])
        columns = {
            "id": [f"P-{number:07d}" for number in rng.permutation(size)],
            "entry": entry,
            "time": time,
            "event": failure == time,
            "died": (other == time) & (failure > time),
            "x": x,
            "z": z,
            "site": rng.choice(list("ABCD"), size),
            "clinic": rng.integers(1000, size=size),
            "risk": 1 / (1 + np.exp(3 - 0.4 * x - 0.3 * z)),
            "cheap_risk": 1 / (1 + np.exp(3 - 0.4 * z)),
            "assayed": rng.random(size) < 0.9,
        }
        self.size, self.rng = size, rng
        self.data = pd.DataFrame(columns | {name: rng.normal(size=size) for name in WIDE})
        self.design = self.case_cohort()
        self.measured = self.data.assign(x=self.data["x"].where(self.design.sampled))
        self.profiles = self.data[self.design.sampled].sample(10_000, replace=True, random_state=1)
        self.profiles = self.profiles.assign(x=rng.normal(size=10_000)).reset_index(drop=True)
        self.survival = {"time": "time", "event": "event", "entry": "entry", "design": self.design}
        self.at = {"at": 3000, "start": 500, **self.survival}

    def case_cohort(self):
        return tp.CaseCohort.draw(self.data, "event", fraction=0.15, strata="site", id="id", rng=1)

    def cox(self, formula=DELAYED, design=None, **options):
        return tp.CoxPH.from_formula(formula, self.data, design or self.design, **options)

    def glm(self, terms=TERMS, **options):
        formula = f"event ~ {terms}"
        return tp.GLM.from_formula(formula, self.data, self.design, family="binomial", **options)

    def draw_nested(self, **options):
        return tp.NestedCaseControl.draw(
            self.data, "time", "event", "entry", controls_per_case=2, id="id", rng=1, **options
        )

    def conditional(self, design):
        formula = "Surv(entry, time, event) ~ x + v0"
        return tp.ConditionalLogit.from_formula(formula, self.data, design).fit()

    def sieve(self):
        return tp.SieveCoxPH.from_formula(DELAYED, self.measured, self.design, expensive="x").fit()

    def imputed(self):
        model = tp.MultipleImputation.from_formula(
            DELAYED, self.measured, self.design, model=tp.CoxPH, impute="x ~ z"
        )
        return model.fit(imputations=10, rng=1, progress=False)

    def marginalized(self, design=None, **options):
        return tp.MarginalizedTransition.from_formula(
            REPEATED, self.visits, design, id="id", visit="visit", **options
        ).fit()

    def draw_pattern(self):
        return tp.ResponsePattern.draw(self.visits, "id", "y", probabilities=(0.2, 0.6, 1), rng=1)

    @cached_property
    def visits(self):
        frame = self.data.loc[np.repeat(range(self.size // 20), 30), ["id", "x"]]
        frame = frame.reset_index(drop=True).assign(w=self.rng.normal(size=len(frame)))
        frame["visit"] = frame.index % 30
        plan = tp.MarginalizedTransition.from_formula("~ x + w", frame, id="id", visit="visit")
        return frame.assign(y=plan.simulate([-2.5, 0.3, 0.3, 1, 0.5], rng=1))

    @cached_property
    def arrays(self):
        return [self.data[names].to_numpy() for names in ("time", WIDE, "event", "entry")]

    fit = cached_property(lambda self: self.cox().fit())
    base = cached_property(lambda self: self.cox(DELAYED.replace("x + ", "")).fit())
    death = cached_property(lambda self: self.cox("Surv(entry, time, died) ~ z").fit())
    in_strata = cached_property(lambda self: self.cox(f"{PLAIN} + strata(clinic)").fit())
    logistic = cached_property(lambda self: self.glm().fit())
    nested = cached_property(lambda self: self.draw_nested(match="site"))
    calipers = cached_property(lambda self: self.draw_nested(match="site", caliper={"z": 0.2}))
    matched_fit = cached_property(lambda self: self.conditional(self.nested))
    sieve_fit = cached_property(sieve)
    pooled = cached_property(imputed)
    pattern = cached_property(draw_pattern)
    repeated_fit = cached_property(marginalized)
    episodes = cached_property(
        lambda self: tp.split_follow_up(self.data, "time", "event", TIMES, "entry")
    )


def reopen_design(design):
    with tempfile.TemporaryDirectory() as folder:
        design.save(Path(folder, "design.json"))
        return tp.load_design(Path(folder, "design.json"))


def reopen_fit(fit):
    file = io.BytesIO()
    fit.save(file)
    return tp.load_results(io.BytesIO(file.getvalue()))


def risks(fit, study, **options):
    return fit.absolute_risk(study.profiles, TIMES, **{"start": 500, "extend": True} | options)


FEATURES = {
    "CaseCohort.draw": Study.case_cohort,
    "Stratified.draw, 1,000 strata": lambda s: tp.Stratified.draw(
        s.data, s.size // 4, "clinic", id="id", rng=1
    ),
    "CaseControl.draw, matched": lambda s: tp.CaseControl.draw(
        s.data, "event", 2, match="site", id="id", rng=1
    ),
    "NestedCaseControl.draw, 1,000 strata": lambda s: s.draw_nested(match="clinic"),
    "NestedCaseControl.draw, calipers": lambda s: s.draw_nested(caliper={"z": 0.2}),
    "GoodnessOfFit.draw": lambda s: tp.GoodnessOfFit.draw(
        s.data, "event", "cheap_risk", id="id", rng=1
    ),
    "ResidualExtremes.draw": lambda s: tp.ResidualExtremes.draw(
        s.data, s.data["event"] - s.data["cheap_risk"], s.size // 10, id="id", rng=1
    ),
    "ResponsePattern.draw, 30 visits": Study.draw_pattern,
    "design summary and frame": lambda s: (str(s.design.summary()), s.design.to_frame()),
    "design saved and loaded": lambda s: reopen_design(s.calipers),
    "design calibrated, 50 covariates": lambda s: s.design.calibrate(
        "~ " + " + ".join(WIDE), s.data
    ),
    "design adjusted for failed assays": lambda s: s.design.adjust_for_nonresponse(
        s.data, "assayed"
    ),
    "Cox": lambda s: s.cox().fit(),
    "Cox, Borgan II": lambda s: s.cox(estimator="borgan-ii").fit(),
    "Cox, 50 covariates": lambda s: s.cox(" + ".join([DELAYED, *WIDE])).fit(),
    "Cox, 50 covariates, arrays": lambda s: tp.CoxPH(
        *s.arrays[:3], entry=s.arrays[3], design=s.design
    ).fit(),
    "Cox, 1,000 strata": lambda s: s.cox(f"{PLAIN} + strata(clinic)").fit(),
    "Cox, several rows a subject": lambda s: tp.CoxPH.from_formula(
        DELAYED, s.episodes, s.design
    ).fit(),
    "Cox, nested with calipers": lambda s: s.cox(design=s.calipers).fit(),
    "Cox, 50 bootstrap replicates": lambda s: s.cox().fit(
        "bootstrap", replicates=50, rng=1, progress=False
    ),
    "Cox residuals and proportionality": lambda s: (
        (fit := s.cox().fit()).resid_dfbeta,
        fit.test_proportional_hazards(),
    ),
    "Cox summary": lambda s: s.fit.summary().as_html(),
    "Cox fit saved and loaded": lambda s: reopen_fit(s.fit),
    "Cox risks": lambda s: risks(s.fit, s),
    "Cox risks, own starts": lambda s: risks(s.fit, s, start="entry"),
    "Cox risks, 1,000 strata": lambda s: risks(s.in_strata, s),
    "Cox risks, competing": lambda s: risks(s.fit, s, competing=s.death),
    "ConditionalLogit": lambda s: s.conditional(s.calipers),
    "ConditionalLogit risks": lambda s: risks(s.matched_fit, s),
    "Kaplan-Meier curves": lambda s: tp.kaplan_meier(
        s.data, by="site", start=500, **s.survival
    ).to_frame(),
    "GLM": lambda s: s.glm().fit(),
    "GLM, 50 covariates": lambda s: s.glm(" + ".join(WIDE)).fit(),
    "GLM, 50 covariates, arrays": lambda s: tp.GLM(
        s.arrays[2], s.arrays[1], family="binomial", design=s.design
    ).fit(),
    "GLM predictions": lambda s: s.logistic.get_prediction(s.profiles).summary_frame(),
    "SieveCoxPH": Study.sieve,
    "SieveCoxPH risks": lambda s: risks(s.sieve_fit, s),
    "SieveGLM": lambda s: tp.SieveGLM.from_formula(
        f"event ~ {TERMS}", s.measured, s.design, family="binomial", expensive="x"
    ).fit(),
    "MarginalizedTransition, 30 visits": Study.marginalized,
    "MarginalizedTransition, corrected": lambda s: s.marginalized(s.pattern),
    "MarginalizedTransition predictions": lambda s: s.repeated_fit.get_prediction(s.visits),
    "MultipleImputation, Cox": Study.imputed,
    "MultipleImputation risks": lambda s: risks(s.pooled, s),
    "rake": lambda s: tp.rake(s.fit, impute="x ~ z"),
    "concordance": lambda s: tp.concordance(s.data, score="risk", **s.survival).bse,
    "brier_score": lambda s: tp.brier_score(s.data, risk="risk", **s.at).bse,
    "roc, time-dependent": lambda s: tp.roc(s.data, score="risk", **s.at).auc.bse,
    "roc, binary": lambda s: tp.roc(s.data, "event", "risk", s.design).auc.bse,
    "calibration": lambda s: tp.calibration(s.data, risk="risk", **s.at).to_frame(),
    "decision_curve": lambda s: tp.decision_curve(s.data, risk="risk", **s.at).to_frame(),
    "evaluate, five folds": lambda s: tp.evaluate(s.fit, [3000], cv=5, start=500, rng=1),
    "added_value": lambda s: tp.added_value(s.base, s.fit, times=[3000], start=500),
    "baseline_table": lambda s: tp.baseline_table(s.data, [*WIDE, "site"], s.design, by="event"),
    "optimal_allocation, 1,000 strata": lambda s: tp.optimal_allocation(
        s.data, s.data["z"], s.size // 4, "clinic"
    ),
    "pull_list": lambda s: tp.pull_list(s.nested, 96, rng=1),
}


def import_time():
    compileall.compile_dir(Path(tp.__file__).parent, quiet=1)  # as an installer does
    script = (
        "import time, statsmodels.base.model, statsmodels.genmod.generalized_linear_model;"
        "start = time.process_time(); import twophase; print(time.process_time() - start)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))


def measure(feature, study):
    feature(study)  # builds whatever it starts from
    return best_time(lambda: feature(study), 0.2), peak_memory(lambda: feature(study))


def main(words):
    warnings.simplefilter("ignore", tp.TwoPhaseWarning)
    studies = Study(USUAL), Study(10 * USUAL)
    print(f"| Feature | ms at N = {USUAL:,} | ms at {10 * USUAL:,} | Time grows | Memory grows |")
    for name, feature in FEATURES.items():
        if not words or any(word in name for word in words):
            usual, large = np.array([measure(feature, study) for study in studies])
            time, memory = large / usual
            verdict = "" if time <= MOST_TIME and memory <= MOST_MEMORY else " MISSED"
            times = f"{usual[0] * 1e3:,.1f} | {large[0] * 1e3:,.0f}"
            print(f"| {name} | {times} | {time:.1f} | {memory:.1f} |{verdict}", flush=True)
    print(f"import twophase adds {import_time():.2f} s to statsmodels' models (target 0.2 s)")


if __name__ == "__main__":
    main(sys.argv[1:])
