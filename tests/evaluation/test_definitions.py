"""Each measure against a slow version of its definition, and its influence against a derivative."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.evaluation.cohorts import SURVIVAL, bernoulli, cox, logistic, small

DATA = small()
DESIGN = bernoulli(DATA)
ROWS = DATA[DATA["sampled"]]
W = 1 / ROWS["chance"].to_numpy()
TIME, X, Z, RISK, OTHER = (ROWS[name].to_numpy() for name in ("time", "x", "z", "risk", "other"))
EVENT, GROUP = ROWS["event"].to_numpy(bool), ROWS["group"].to_numpy()
AT = 6
ENTRIES = pytest.mark.parametrize("entry", [None, "entry"])


def entries(entry):
    return ROWS["entry"].to_numpy() if entry else np.zeros(len(W))


def masses(entry, start=0, stop=AT, growth=lambda t, before: 1.0):
    """Return the share of the cohort that each case and survivor stands for, and who is a case."""
    mass, survival = np.zeros(len(W)), 1.0
    for t in np.unique(TIME[EVENT & (start < TIME) & (stop >= TIME)]):
        at_risk = W * growth(t, True) * ((entries(entry) < t) & (t <= TIME))
        cases = at_risk * (EVENT & (t == TIME)) / at_risk.sum()
        mass += survival * cases
        survival *= 1 - cases.sum()
    is_case = mass > 0
    left = W * growth(stop, False) * ((entries(entry) <= stop) & (stop < TIME))
    return mass + survival * left / left.sum(), is_case


def ordered(score):
    return (score[:, None] > score) + 0.5 * (score[:, None] == score)


def area(score, mass, is_case):
    return np.average(ordered(score), weights=np.outer(mass * is_case, mass * ~is_case))


@ENTRIES
@pytest.mark.parametrize("method", ["harrell", "uno"])
@pytest.mark.parametrize(("horizon", "strata"), [(None, None), (AT, "group")])
def test_concordance(entry, method, horizon, strata):
    own = TIME[:, None]
    pairs = (entries(entry) < own) & ((own < TIME) | ((own == TIME) & ~EVENT))
    pairs &= (EVENT & ((horizon or np.inf) >= TIME))[:, None]
    if strata:
        pairs &= GROUP[:, None] == GROUP
    emphasis = np.array([uno_weight(entry, t) for t in TIME]) if method == "uno" else 1.0
    expected = np.average(ordered(X), weights=pairs * np.outer(W * emphasis, W))
    options = {"entry": entry, "method": method, "horizon": horizon, "strata": strata}
    index = tp.concordance(DATA, score="x", design=DESIGN, **SURVIVAL, **options)
    assert index.estimate == pytest.approx(expected, rel=1e-10)


def uno_weight(entry, time):
    def at_risk(t):
        return W @ ((entries(entry) < t) & (t <= TIME))

    earlier = np.unique(TIME[EVENT & (time > TIME)])
    survival = np.prod([1 - W @ (EVENT & (t == TIME)) / at_risk(t) for t in earlier])
    return (survival / at_risk(time)) ** 2


def check_measures_of_risk(mass, is_case, **options):
    shared = {"at": AT, "design": DESIGN, **SURVIVAL, **options}
    found = [
        tp.brier_score(DATA, risk="risk", **shared),
        tp.roc(DATA, score="x", **shared).auc,
        tp.calibration(DATA, risk="risk", **shared).observed,
        tp.decision_curve(DATA, risk="risk", **shared).net_benefit(0.25),
    ]
    expected = [
        mass @ (RISK - is_case) ** 2,
        area(X, mass, is_case),
        np.average(is_case, weights=mass),
        mass @ ((RISK >= 0.25) * np.where(is_case, 1, -1 / 3)),
    ]
    assert_allclose([measure.estimate for measure in found], expected, rtol=1e-8)


@ENTRIES
@pytest.mark.parametrize("start", [None, 2])
def test_measures_of_risk(entry, start):
    check_measures_of_risk(*masses(entry, start or 0), entry=entry, start=start)


def test_masses_are_inverse_probabilities_of_censoring():
    def uncensored(until):  # at a tie, events come first
        lost = [(W @ (~EVENT & (t == TIME)), t) for t in np.unique(TIME[until > TIME])]
        return np.prod([1 - w / (w + W @ (t < TIME)) if w else 1 for w, t in lost])

    is_case = EVENT & (TIME <= AT)
    chances = np.array([uncensored(min(t, AT + 0.5)) for t in TIME])
    check_measures_of_risk(W * (is_case | (TIME > AT)) / chances / W.sum(), is_case)


@ENTRIES
def test_a_cox_model_of_censoring(entry):
    model = cox(
        DATA.assign(event=1 - DATA["event"]), DESIGN, "z", entry=bool(entry), estimator="ipw"
    )
    relative = np.exp(Z * model.params["z"])
    hazard = model.baseline_cumulative_hazard(np.arange(TIME.max() + 1)).to_numpy()

    def growth(t, before):
        return np.exp(relative * (hazard[int(t) - before] - hazard[entries(entry).astype(int)]))

    if entry:
        mass, is_case = masses(entry, growth=growth)
    else:
        is_case = EVENT & (TIME <= AT)
        until = np.where(is_case, TIME - 1, AT).astype(int)
        mass = W * (is_case | (TIME > AT)) * np.exp(relative * hazard[until]) / W.sum()
    check_measures_of_risk(mass, is_case, entry=entry, censoring="~ z")


def test_integrated_brier_score_joins_the_scores_from_zero():
    shared = {"risk": ["other", "risk"], "at": [2, 6], "design": DESIGN, **SURVIVAL}
    scores = tp.brier_score(DATA, **shared).estimate
    expected = np.trapezoid([0, *scores], [0, 2, 6]) / 6
    assert tp.integrated_brier_score(DATA, **shared).estimate == pytest.approx(expected)


def roc_points(score, mass, is_case):
    positive = score >= np.append(np.inf, np.unique(score)[::-1])[:, None]
    return [positive @ (mass * who) / (mass @ who) for who in (~is_case, is_case)]


def test_roc_curve():
    curve, (fpr, tpr) = tp.roc(DATA, "event", "x", DESIGN), roc_points(X, W, EVENT)
    assert_allclose(curve.curve[["fpr", "tpr"]].T, [fpr, tpr], atol=1e-12)
    assert curve.auc.estimate == pytest.approx(np.trapezoid(tpr, fpr))
    for rate in (0.1, 0.2, 0.55):
        assert curve.tpr(rate).estimate == pytest.approx(np.interp(rate, fpr, tpr))


def test_adjusted_curve_is_the_cases_mean_of_the_groups_curves():
    curve = tp.roc(DATA, "event", "x", DESIGN, adjust="group")
    groups = [W * (name == GROUP) for name in "ab"]
    cases = [weights @ EVENT for weights in groups]
    areas = [area(X, weights, EVENT) for weights in groups]
    heights = [np.interp(0.2, *roc_points(X, weights, EVENT)) for weights in groups]
    assert curve.auc.estimate == pytest.approx(np.average(areas, weights=cases))
    assert curve.tpr(0.2).estimate == pytest.approx(np.average(heights, weights=cases))
    assert np.trapezoid(*curve.curve[["tpr", "fpr"]].T.to_numpy()) == pytest.approx(
        curve.auc.estimate, abs=0.003
    )


def test_a_combination_is_the_weighted_logistic_fit():
    expected = tp.evaluate(logistic(DATA, DESIGN, estimator="ipw"))["auc"].estimate
    assert tp.roc(DATA, "event", ["x", "z"], DESIGN).auc.estimate == pytest.approx(expected)


def test_calibration_groups_have_their_own_kaplan_meier():
    curve = tp.calibration(DATA, risk="risk", at=3, design=DESIGN, groups=2, **SURVIVAL).curve
    low = DATA["risk"] <= np.sort(RISK)[curve["subjects"].iloc[0] - 1]
    for (_, row), part in zip(curve.iterrows(), (low, ~low), strict=True):
        own = tp.calibration(DATA, risk="risk", at=3, design=DESIGN, subset=part, **SURVIVAL)
        expected = [own.expected.estimate, own.observed.estimate, own.observed.bse]
        assert_allclose(row[["predicted", "observed", "se"]], expected)
    assert_allclose(curve["share"], 0.5, atol=0.05)


@ENTRIES
@pytest.mark.parametrize("categories", [None, [0.2, 0.4]])
def test_reclassification(entry, categories):
    mass, is_case = masses(entry)
    old, new = (np.digitize(r, categories) if categories else r for r in (OTHER, RISK))
    up, down = (np.average(np.sign(new - old), weights=mass * who) for who in (is_case, ~is_case))
    gains = [np.average(RISK - OTHER, weights=mass * who) for who in (is_case, ~is_case)]
    options = {"are_risks": True, "categories": categories, "entry": entry, **SURVIVAL}
    found = tp.added_value("other", "risk", AT, data=DATA, design=DESIGN, **options).estimate
    names = [f"{name} at 6" for name in ("nri", "nri_events", "nri_nonevents", "idi")]
    assert_allclose(found[names], [up - down, up, -down, gains[0] - gains[1]])


def check_influence(measures_of):
    """An influence value is the estimate's derivative in the subject's weight."""
    direction = np.random.default_rng(1).normal(size=len(DATA))

    def moved(step):
        chance = 1 / (1 / DATA["chance"].to_numpy() + step * direction)
        design = tp.Bernoulli(DATA, "sampled", chance, id="id")
        return np.array([measure.estimate for measure in measures_of(design)])

    derivatives = (moved(1e-4) - moved(-1e-4)) / 2e-4
    found = [measure.influence @ direction[DATA["sampled"]] for measure in measures_of(DESIGN)]
    assert_allclose(found, derivatives, rtol=1e-4, atol=1e-8)


@ENTRIES
@pytest.mark.parametrize("start", [None, 2])
@pytest.mark.parametrize("censoring", ["km", "~ z + group"])
def test_influence_on_survival_measures(entry, start, censoring):
    def measures_of(design):
        period = {"design": design, "entry": entry, "start": start, **SURVIVAL}
        shared = {"at": AT, "censoring": censoring, **period}
        calibration = tp.calibration(DATA, risk="risk", estimator="ipw", **shared)
        return [
            tp.concordance(DATA, score="x", strata="group", **period),
            tp.concordance(DATA, score="x", method="uno", horizon=AT, **period),
            tp.brier_score(DATA, risk="risk", **shared),
            tp.integrated_brier_score(DATA, risk=["other", "risk"], **shared | {"at": [4, AT]}),
            tp.roc(DATA, score="x", **shared).auc,
            tp.roc(DATA, score="x", adjust="group", **shared).auc,
            tp.decision_curve(DATA, risk="risk", **shared).net_benefit(0.3),
            calibration.observed_to_expected,
            calibration.slope,
        ]

    check_influence(measures_of)


def test_influence_on_binary_measures():
    fit = logistic(small(seed=6), None, estimator="ipw")

    def measures_of(design):
        evaluation = tp.evaluate(fit, data=DATA, design=design)
        return [evaluation[name] for name in evaluation if not name.startswith(("auc", "tpr"))]

    check_influence(measures_of)


@pytest.mark.parametrize(
    ("fit", "terms", "times"),
    [
        (logistic, "z", None),
        (cox, "z", AT),
        (cox, "offset(0.3 * z) + strata(group)", AT),
        (partial(cox, entry=True, ties="breslow"), "z", AT),
    ],
)
def test_influence_on_changes_includes_the_refitting(fit, terms, times):
    def measures_of(design):
        fits = (fit(DATA, design, own, estimator="ipw") for own in (terms, f"{terms} + x"))
        added = tp.added_value(*fits, times)
        return [added[name] for name in added if name.startswith(("idi", "brier"))]

    check_influence(measures_of)
