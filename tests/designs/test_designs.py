from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp

SMALL = pd.DataFrame({"h": list("aaaabbbbb"), "u": [1.0, 4, -2, 0.5, 3, 3, -7, 1, 2]})
DRAWS = {
    "stratified": lambda d, rng: tp.Stratified.draw(d, 700, ["study", "event"], id="id", rng=rng),
    "bernoulli": lambda d, rng: tp.Bernoulli.draw(d, 0.1 + d["event"] * 0.7, id="id", rng=rng),
    "case-cohort": lambda d, rng: tp.CaseCohort.draw(
        d, "event", fraction=0.1, strata="stage", id="id", rng=rng
    ),
}


@pytest.fixture(params=DRAWS)
def draw(request):
    return DRAWS[request.param]


def test_stratified_variance_is_unbiased_over_every_sample():
    totals, parts = [], []
    for first, second in product(combinations(range(4), 2), combinations(range(4, 9), 3)):
        design = tp.Stratified(SMALL, SMALL.index.isin([*first, *second]), "h")
        totals.append(design.weights @ SMALL["u"])
        parts.append(np.ravel(design.covariance_by_phase(SMALL["u"])))
    assert_allclose(np.mean(totals), SMALL["u"].sum())
    assert_allclose(np.mean(parts, axis=0), [SMALL["u"] @ SMALL["u"], np.var(totals)])


def test_independent_variance_is_the_sandwich(wilms):
    design = DRAWS["bernoulli"](wilms, 1)
    weighted = design.weights * wilms["age"]
    assert_allclose(design.covariance(wilms["age"]), weighted @ weighted)


def test_influence_may_come_in_any_natural_shape(wilms, draw):
    design = draw(wilms, 1)
    values = wilms[["age", "stage"]].where(design.sampled)
    expected = design.covariance(values)
    assert list(expected.columns) == ["age", "stage"]
    for form in (values[::-1], values.dropna(), values.to_numpy(), values.dropna().to_numpy()):
        assert_allclose(design.covariance(form), expected)
    with pytest.raises(ValueError, match="missing or infinite"):
        design.covariance(values.dropna()[1:])


def test_a_seed_draws_the_same_ids_in_any_order(wilms, draw):
    shuffled = wilms.sample(frac=1, random_state=1)
    assert draw(shuffled, 5).sampled.sort_index().equals(draw(wilms, 5).sampled)
    assert not draw(wilms, 6).sampled.equals(draw(wilms, 5).sampled)


def test_subjects_are_drawn_as_often_as_stated():
    rng = np.random.default_rng(2)
    designs = [tp.Stratified.draw(SMALL, {"b": 2, "a": 3}, "h", rng=rng) for _ in range(600)]
    frequency = np.mean([design.is_sampled for design in designs], axis=0)
    assert_allclose(frequency, designs[0].probabilities, atol=0.07)


def test_a_total_is_shared_in_proportion_with_two_from_each():
    data = pd.DataFrame({"h": np.repeat([1, 2, 3, 4], [1, 9, 300, 690])})
    design = tp.Stratified.draw(data, 102, "h", rng=1)
    assert list(design.sampled.groupby(data["h"]).sum()) == [1, 2, 30, 69]
    assert tp.Stratified.draw(data, 1000, "h").sampled.all()


def test_case_cohort_holds_every_case_and_its_subcohort(wilms):
    design = tp.CaseCohort.draw(wilms, "event", size={3: 100, 4: 150}, strata="study", rng=1)
    assert (design.weights[wilms["event"] == 1] == 1).all()
    assert_allclose(design.weights.groupby(wilms["study"]).sum(), wilms.groupby("study").size())
    assert isinstance(design.subcohort, tp.Stratified)
    assert list(design.subcohort.sampled.groupby(wilms["study"]).sum()) == [100, 150]
    assert design.selection_variables == ["event", "study"]


@pytest.mark.parametrize("whole", [True, False])
def test_resampling_lets_the_number_of_cases_vary(wilms, whole):
    data = wilms if whole else wilms.query("event == 1 or subcohort == 1")
    design = tp.CaseCohort(data, "event", "subcohort", cohort_size=len(wilms))
    rng = np.random.default_rng(3)
    weights = np.array([design.resample(rng) for _ in range(400)])
    assert_allclose(weights.sum(axis=1), len(wilms))
    assert_allclose((weights @ data["event"]).std(), np.sqrt(571 * (1 - 571 / 4028)), rtol=0.12)


def test_summary_and_frame(wilms):
    design = tp.CaseCohort(wilms, "event", "subcohort", "local_unfavorable", id="id")
    for figure in ("4,028", "571", "668 (16.6%)", "1,154", "1.00 to 5.97", "769.6", "0.1840"):
        assert figure in str(design.summary())
    frame = design.to_frame()
    assert frame["id"].equals(wilms["id"])
    assert_allclose(frame["weight"], design.weights)


def test_several_rows_a_subject():
    rows = pd.DataFrame({"id": list("aabbc"), "e": [0, 1, 0, 0, 0], "sub": [0, 0, 1, 1, 1]})
    design = tp.CaseCohort(rows, "e", "sub", cohort_size=9, id="id")
    assert list(design.weights) == [1, 1, 4, 4, 4]
    assert list(design.to_frame()["id"]) == list("abc")
    with pytest.raises(ValueError, match=r"'sub' must be the same.*\(id 'a'\)"):
        tp.CaseCohort(rows.assign(sub=rows["e"]), "e", "sub", id="id")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tp.Stratified.draw(SMALL, {"a": 5, "b": 2}, "h"), "asks for 5 from h = 'a'"),
        (lambda: tp.Stratified.draw(SMALL, {"a": 2}, "h"), "one value for h = 'b'"),
        (lambda: tp.Stratified.draw(SMALL, {"a": 2, "b": 2, "B": 2}, "h"), "lists 'B'"),
        (lambda: tp.Stratified.draw(SMALL, 0.5), "whole number"),
        (lambda: tp.Stratified.draw(SMALL, 10), "cohort has 9"),
        (lambda: tp.Stratified(SMALL, SMALL["h"] == "a", "h"), "Nobody is sampled from h = 'b'"),
        (lambda: tp.Stratified(SMALL, SMALL["u"] > 0, "h", cohort_size=90), "map each stratum"),
        (lambda: tp.Stratified(SMALL, SMALL["u"] > 0, cohort_size=5), "smaller than"),
        (lambda: tp.Stratified(SMALL, SMALL["u"] > 0, cohort_size=10**12), "the limit"),
        (lambda: tp.Stratified(SMALL, SMALL["u"][:4] > 0), "does not line up"),
        (lambda: tp.Stratified(SMALL.set_index("h"), np.ones(9)), "2 repeated labels"),
        (lambda: tp.Bernoulli(SMALL, SMALL["u"] > 0, "u"), "'u' must be a probability"),
        (lambda: tp.Bernoulli(SMALL, SMALL["u"] > 0, 0), "above 0 for a sampled subject"),
        (lambda: tp.CaseCohort.draw(SMALL, SMALL["u"] < 0), "size or its fraction"),
        (lambda: tp.CaseCohort.draw(SMALL, SMALL["u"] < 0, fraction=15), "at most 1"),
    ],
)
def test_clear_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


IDS = {
    "numbers": lambda d: d["id"],
    "text": lambda d: "é " + d["id"].astype(str),
    "leading zeros": lambda d: d["id"].astype(str).str.zfill(6).astype(object),
    "huge": lambda d: d["id"] + 2**60,
}


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_a_saved_design_gives_the_same_fit(wilms, draw, ids, tmp_path):
    wilms = wilms.assign(id=ids(wilms), study=pd.to_datetime(wilms["study"], unit="D"))
    wilms["stage"] = pd.cut(wilms["stage"], [0, 2, 4])
    design = draw(wilms, 1)
    design.save(tmp_path / "design.json")
    loaded = tp.load_design(tmp_path / "design.json")
    assert type(loaded) is type(design)
    assert str(loaded.summary()) == str(design.summary())
    later = wilms.sample(frac=1, random_state=1).reset_index(drop=True)
    fits = [
        tp.CoxPH.from_formula("Surv(time, event) ~ age", later, d).fit() for d in (design, loaded)
    ]
    assert fits[0].bse.equals(fits[1].bse)


def test_saving_needs_ids_and_never_leaves_half_a_file(wilms, tmp_path, monkeypatch):
    path = tmp_path / "design.json"
    with pytest.raises(ValueError, match="id="):
        tp.Stratified.draw(wilms, 50).save(path)
    tp.Stratified.draw(wilms, 50, id="id").save(path)

    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        tp.Stratified.draw(wilms, 60, id="id").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert tp.load_design(path).sample_size == 50


def test_damaged_and_newer_files_are_refused(wilms, tmp_path):
    path = tmp_path / "design.json"
    tp.Stratified.draw(wilms, 50, id="id").save(path)
    text = path.read_text()
    for content, message in [
        (text[:900], "damaged"),
        ("[1]", "not something that twophase saved"),
        (text.replace('"version":2', '"version":99'), "Upgrade twophase"),
    ]:
        path.write_text(content)
        with pytest.raises(ValueError, match=message):
            tp.load_design(path)


def test_a_draw_is_unrelated_to_data_from_the_same_seed():
    data = pd.DataFrame({"marker": np.random.default_rng(1).random(4000)})
    design = tp.Stratified.draw(data, 1000, rng=1)
    assert abs(data["marker"][design.sampled].mean() - 0.5) < 0.04


def test_covariance_takes_a_fits_influence_which_is_indexed_by_id(wilms, draw):
    design = draw(wilms, 1)
    fit = tp.CoxPH.from_formula("Surv(time, event) ~ unfavorable + age", wilms, design).fit()
    assert_allclose(design.covariance(fit.influence), fit.cov_params())


@pytest.mark.parametrize("kind", ["stratified", "case-cohort"])
def test_arrays_in_another_order_need_ids(wilms, kind):
    design = DRAWS[kind](wilms, 1)
    expected = tp.CoxPH(wilms["time"], wilms["age"], wilms["event"], design=design).fit().params
    for rows in (wilms, wilms[design.sampled]):
        time, age, event, ids = rows.sort_values("age")[["time", "age", "event", "id"]].to_numpy().T
        with pytest.raises(ValueError, match="its events have moved"):
            tp.CoxPH(time, age, event, design=design)
        with pytest.raises(ValueError, match="its events have moved"):
            tp.GLM(event, age, design=design)
        assert_allclose(tp.CoxPH(time, age, event, design=design, id=ids).fit().params, expected)


def test_a_subset_that_drops_failed_assays_is_reported(wilms, draw):
    design = draw(wilms, 1)
    study = wilms.assign(marker=wilms["unfavorable"].where(wilms["id"] % 9 > 0))
    formula, observed = "Surv(time, event) ~ marker", study["marker"].notna()
    with pytest.warns(tp.WeightWarning, match="adjust_for_nonresponse"):
        model = tp.CoxPH.from_formula(formula, study, design, subset=observed)
    assert "failed assays" in model.fit().notes[-1]
