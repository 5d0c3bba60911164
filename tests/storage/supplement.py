"""The archive's second part: the other stored classes, special fits, and everything's intervals."""

import json
import pickle
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import twophase as tp
from tests.storage.readings import OF_FITS, Exponential, capped, load, mean_of_x, read
from twophase._storage.schema import RECORDS
from twophase._storage.stored import CLASSES
from twophase.evaluation.cross_validation import TrainingWeights

FOLDER = "supplement"
SURVIVAL = "Surv(time, event) ~ x + z"
STRATIFIED = f"{SURVIVAL} + strata(centre)"
FOLLOW_UP = {"time": "time", "event": "event"}


def cox(formula, data, design, cov_type=None, **options):
    model = tp.CoxPH.from_formula(formula, data, design, **options)
    bootstrap = {"replicates": 20, "rng": 1} if cov_type == "bootstrap" else {}
    return model.fit(cov_type, progress=False, **bootstrap)


def make_fits(data, design, matched, rng):
    """Return the fits, and the pairs of fits to competing events."""
    visits = data.merge(pd.DataFrame({"visit": [0, 1, 2]}), how="cross")
    visits["y"] = (rng.logistic(size=len(visits)) < visits["x"] / 2 - 1).astype(int)
    pattern = tp.ResponsePattern.draw(visits, "id", "y", probabilities=(0.2, 0.4, 1), rng=rng)
    sets = data.head(120).assign(set=np.arange(120) // 3, case=np.arange(120) % 3 == 0)
    comparisons = "I((z > 0) + (x > 0))"

    def glm(formula):
        return tp.GLM.from_formula(formula, data, design, family="binomial").fit()

    def both_causes(formula, design, *arguments, **options):
        formulas = formula, "Surv(time, died) ~ z"
        return [
            cox(formulas[0], data, design, *arguments, **options),
            cox(formulas[1], data, None, id="id"),
        ]

    either = tp.CaseCohort.draw(
        data.assign(either=data["event"] | data["died"]), "either", fraction=0.3, id="id", rng=rng
    )
    nested = tp.NestedCaseControl.draw(data, "time", "event", controls_per_case=3, id="id", rng=rng)
    pulls = tp.pull_list(nested, 12, rng=rng)
    assays = pulls.key.merge(data[["id", "x"]]).eval("x = x + batch / 10")[["code", "x"]]
    in_batches = pulls.merge(data.drop(columns="x"), assays)
    gappy = data.assign(z=data["z"].mask(np.arange(len(data)) % 9 == 0))
    chained = tp.MultipleImputation(
        SURVIVAL, gappy, design, model=tp.CoxPH, impute=["x ~ 1", "z"]
    ).fit(3, rng=rng)
    completed = [chained.completed(number) for number in range(3)]
    within = {"model": tp.ConditionalLogit, "impute": "z", "within_sample": True}
    fits = {
        "imputed, chained": chained,
        "imputed within the sample": tp.MultipleImputation(SURVIVAL, gappy, nested, **within).fit(
            3, rng=rng
        ),
        "pooled Cox fits": tp.pool(cox(SURVIVAL, own, design) for own in completed),
        "pooled GLM fits": tp.pool(
            tp.GLM.from_formula("event ~ x", own, family="binomial").fit() for own in completed
        ),
        "aliquots": tp.ConditionalLogit.from_formula(SURVIVAL, in_batches, nested).fit(),
        "another time scale": tp.ConditionalLogit.from_formula(
            "Surv(later, event) ~ x + z", data.eval("later = 2 * time"), nested
        ).fit(),
        "own function": cox(f"Surv(time, event) ~ {capped.__name__}(x) + z", data, design),
        "own equations": tp.EstimatingEquation(
            mean_of_x, data, design, {"mean": 0.0, "variance": 1.0}
        ).fit(),
        "own model": Exponential.from_formula(SURVIVAL, data, design).fit(),
        "added comparisons": cox(f"Surv(time, event) ~ {comparisons}", data, design),
        "added comparisons, GLM": glm(f"event ~ {comparisons} + x"),
        "many strata": cox(STRATIFIED, data, design),
        "many strata, bootstrap": cox(STRATIFIED, data, design, "bootstrap"),
        "Prentice, strata": cox(STRATIFIED, data, design, estimator="prentice"),
        "Prentice, strata, robust": cox(STRATIFIED, data, design, "robust", estimator="prentice"),
        "Prentice, strata, bootstrap": cox(
            STRATIFIED, data, design, "bootstrap", estimator="prentice"
        ),
        "raked, strata": tp.rake(cox(STRATIFIED, data, design), impute="x ~ z"),
        "fine matching": cox(f"{SURVIVAL} + age", data, matched.smooth()),
        "weighted visits": tp.MarginalizedTransition.from_formula(
            "y ~ x + visit", visits, pattern, id="id", visit="visit", latent=None, estimator="wl"
        ).fit(),
        "labelled sets": tp.ConditionalLogit.from_formula("case ~ x + z", sets, groups="set").fit(),
        "without data": cox(STRATIFIED, data, design),
        "without data, GLM": glm("event ~ x * z"),
    }
    pairs = {
        "competing": [cox(f, data, either) for f in (SURVIVAL, "Surv(time, died) ~ x")],
        "competing, many strata": both_causes(STRATIFIED, design),
        "competing, bootstrap": both_causes(SURVIVAL, design, "bootstrap"),
        "competing, Prentice": both_causes(STRATIFIED, design, estimator="prentice"),
        "competing, Prentice, robust": both_causes(
            STRATIFIED, design, "robust", estimator="prentice"
        ),
        "competing, Prentice, bootstrap": both_causes(
            STRATIFIED, design, "bootstrap", estimator="prentice"
        ),
        "competing, raked": [
            tp.rake(cox(SURVIVAL, data, design), impute="x ~ z"),
            cox("Surv(time, died) ~ z", data, None, id="id"),
        ],
        "competing, fine matching": both_causes(f"{SURVIVAL} + age", matched.smooth()),
    }
    return fits, pairs


def make_others(data, design, matched):
    """Return each saved thing that is not a fit, with the names of its readings."""
    base, other, extended = (
        cox(f"Surv(time, event) ~ {terms}", data, design) for terms in ("z", "x", "x + z")
    )
    timed = {"design": design, "at": 4.0, **FOLLOW_UP}
    untimed = {"design": design, **FOLLOW_UP}
    marker = tp.AssumedMarker("marker", 0.5)
    quickly = {"replicates": 4, "rng": 1, "n_jobs": 1, "progress": False}

    def analysis(cohort, rng):
        return cox(SURVIVAL, cohort, None)

    return {
        "caliper.json": (matched, "design"),
        "response model.json": (
            design.adjust_for_nonresponse(data, "assayed", model="~ event + z"),
            "design",
        ),
        "training weights.json": (
            TrainingWeights(design.calibrate("~ z", data), np.arange(len(data)) % 5 > 0, 0.8),
            "design",
        ),
        "pull list.json": (tp.pull_list(design, 40, rng=1), "pull list"),
        "evaluate.pickle": (tp.evaluate(extended, 4.0), "measures", "evaluation's curves"),
        "cross-validated.pickle": (
            tp.evaluate(extended, 4.0, cv=3, rng=1),
            "measures",
            "evaluation's curves",
        ),
        "added value.pickle": (tp.added_value(base, extended, 4.0), "measures", "added terms"),
        "not nested.pickle": (tp.added_value(base, other, 4.0), "measures", "differences"),
        "slope.pickle": (tp.calibration_slope(data, score="x", **untimed), "measure"),
        "concordance.pickle": (tp.concordance(data, score="risk", **untimed), "measure"),
        "Brier.pickle": (
            tp.brier_score(data, risk=["early_risk", "risk"], at=[2.0, 4.0], **untimed),
            "measures",
        ),
        "roc.pickle": (tp.roc(data, "event", "risk", design), "roc"),
        "roc in time.pickle": (tp.roc(data, score="risk", **timed), "roc"),
        "calibration.pickle": (tp.calibration(data, risk="risk", groups=3, **timed), "calibration"),
        "decision curve.pickle": (tp.decision_curve(data, risk="risk", **timed), "net benefit"),
        "Kaplan-Meier.pickle": (tp.kaplan_meier(data, by="high", **untimed), "survival"),
        "incidence.pickle": (
            tp.cumulative_incidence(data, competing="died", **untimed),
            "incidence",
        ),
        "characteristics.pickle": (tp.baseline_table(data, ["x"], design), "characteristics"),
        "simulation.pickle": (
            tp.simulate(
                lambda rng: data.sample(300, random_state=rng),
                {"cohort": analysis},
                {"x": 0.5, "z": 0.3},
                **quickly,
            ),
            "simulation",
        ),
        "comparison.pickle": (
            tp.compare_designs(
                data, "Surv(time, event) ~ marker + z", marker, 200, designs="random", **quickly
            ),
            "comparison",
        ),
    }


def readings_of(fit):
    """Return the readings that a fit allows."""
    allowed = []
    for name in OF_FITS:
        with suppress(AttributeError, ValueError), np.errstate(invalid="ignore"):
            allowed += [name] * bool(np.isfinite(read(fit, name)).all())
    return allowed


def add_supplement(archive):
    """Add to an open archive that holds the first part."""
    rng, root = np.random.default_rng(2), zipfile.Path(archive)
    first_part = [file for file in root.iterdir() if file.suffix == ".pickle"]
    with archive.open("cohort.csv") as text:
        data = pd.read_csv(text)
    data = data.assign(centre=np.arange(len(data)) % 15, age=rng.uniform(40, 70, 600).round(1))
    design = tp.CaseCohort.draw(data, "event", fraction=0.25, id="id", rng=rng)
    matched = tp.NestedCaseControl.draw(
        data, "time", "event", match="site", caliper={"age": 0.5}, id="id", rng=rng
    )
    assert (matched.probabilities == 0).any()
    fits, pairs = make_fits(data, design, matched, rng)
    items = {f"{name}.pickle": (fit, *readings_of(fit)) for name, fit in fits.items()}
    items |= {f"{name}.pickle": (pair, "competing risks") for name, pair in pairs.items()}
    items |= make_others(data, design, matched)

    numbers = {}
    for file in first_part:
        fit = load(file)
        numbers[file.name] = {name: read(fit, name).tolist() for name in readings_of(fit)}
    with tempfile.TemporaryDirectory() as folder:
        for name, (item, *readings) in items.items():
            path = Path(folder, name)
            if name.startswith("without data"):
                item.save(path, remove_data=True)
                readings = readings_of(load(path))
            elif hasattr(item, "save"):
                item.save(path)
            else:
                path.write_bytes(pickle.dumps(item, protocol=4))
            archive.write(path, f"{FOLDER}/{name}")
            reopened = load(path)
            numbers[f"{FOLDER}/{name}"] = {r: read(reopened, r).tolist() for r in readings}
            for reading, values in numbers[f"{FOLDER}/{name}"].items():
                assert np.isfinite(values).all(), (name, reading)
                assert_allclose(values, read(item, reading), rtol=1e-6, err_msg=name)
    archive.writestr(f"{FOLDER}/numbers", json.dumps(numbers))
    archive.writestr(f"{FOLDER}/schema", json.dumps({tag: RECORDS[tag] for tag in CLASSES}))
