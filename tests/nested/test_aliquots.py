"""After a pull list's merge, each matched set is analysed with its own batch's values."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import twophase as tp
from tests.nested.cohorts import cohort, draw

pytestmark = pytest.mark.filterwarnings("ignore::twophase.WeightWarning")
conditional = tp.ConditionalLogit.from_formula
DATA = cohort(900)
DESIGN = draw(DATA, match="sex", controls_per_case=3)
PULLS = tp.pull_list(DESIGN, 12, rng=1)
KEY = PULLS.key
FORMULA = "Surv(time, event) ~ marker + z"
SETS = {"groups": "set", "time": "set_time", "at_risk": "at_risk"}
PROFILE = {"marker": 0.5, "z": 0.0, "sex": "f"}


def assay(noise=0.0):
    """The marker is x, plus an effect of the batch and any error of the aliquot's own."""
    rng = np.random.default_rng(5)
    effects = rng.normal(size=KEY["batch"].max() + 1)[KEY["batch"]]
    truth = DATA.set_index("id")["x"][KEY["id"]].to_numpy()
    return KEY[["code"]].assign(marker=truth + effects + noise * rng.normal(size=len(KEY)))


@cache
def specimens():
    """Each member of each set, with its specimen in the first batch that holds the whole set."""
    found = DESIGN.sets.merge(KEY.drop(columns="case"), on="id")
    whole = found[found.groupby(["set", "batch"])["id"].transform("size") == 4]
    return whole[whole["batch"] == whole.groupby("set")["batch"].transform("min")]


def by_hand(results):
    return specimens().merge(results, on="code").merge(DATA, on="id")


def test_an_additive_batch_effect_cancels_exactly():
    study = PULLS.merge(DATA, assay())
    truth = conditional("Surv(time, event) ~ x + z", DATA, DESIGN).fit()
    mixed = conditional(FORMULA, study[[*DATA, "marker"]], DESIGN).fit()
    assert abs(mixed.params["marker"] - truth.params["x"]) > 0.05
    from_csv = pd.read_csv(io.StringIO(study.sample(frac=1, random_state=0).to_csv()))
    models = [
        *(conditional(FORMULA, d, DESIGN) for d in (study, study.dropna(), from_csv)),
        conditional(FORMULA, study.convert_dtypes(), DESIGN),
        conditional(FORMULA, study, DESIGN).rebuild(),
        conditional("event ~ marker + z", study, DESIGN),
        conditional("case ~ marker + z", DESIGN.sets.merge(study), groups="set"),
    ]
    for fit in (model.fit() for model in models):
        assert_allclose([fit.params, fit.bse], [truth.params, truth.bse], rtol=1e-9)
        assert "own batch's values of 'marker'" in " ".join(fit.notes)


@pytest.mark.parametrize("cov_type", ["nonrobust", "robust"])
def test_everything_is_that_of_the_sets_put_together_by_hand(cov_type):
    results, terms = assay(0.3), "marker + I(marker > 0) + marker:z + offset(marker**2 / 9)"
    study = PULLS.merge(DATA, results)
    fit = conditional(f"Surv(time, event) ~ {terms}", study, DESIGN).fit(cov_type)
    members = by_hand(results)
    expected = conditional(f"case ~ {terms} + strata(sex)", members, **SETS).fit(cov_type)
    file = io.BytesIO()
    fit.save(file)
    for each in (fit, tp.load_results(io.BytesIO(file.getvalue()))):
        assert_allclose(each.params, expected.params)
        assert_allclose(each.cov_params(), expected.cov_params())
        assert_allclose(each.set_influence, expected.set_influence, atol=1e-12)
        assert_allclose(each.absolute_risk(PROFILE, 6), expected.absolute_risk(PROFILE, 6))
    scores = pd.DataFrame(expected.model.score_obs(fit.params)).groupby(members["id"]).sum()
    assert_allclose(fit.model.score_obs(fit.params), scores, atol=1e-10)


def test_the_bootstrap_is_free_of_the_batch_effect():
    study, options = PULLS.merge(DATA, assay()), {"replicates": 20, "rng": 1, "progress": False}
    fit, truth = (
        conditional(f"Surv(time, event) ~ {name} + z", study, DESIGN).fit("bootstrap", **options)
        for name in ("marker", "x")
    )
    assert_allclose(fit.cov_params(), truth.cov_params())


def test_subsets_and_cross_validation_keep_each_sets_batch():
    study, half = PULLS.merge(DATA, assay()), DATA["site"] > 0
    fit = conditional(FORMULA, study, DESIGN).fit()
    truth = conditional("Surv(time, event) ~ x + z", DATA, DESIGN, subset=half).fit()
    assert_allclose(fit.model.rebuild(subset=half).fit().params, truth.params)
    assert np.isfinite(tp.evaluate(fit, 6, cv=3, rng=1).to_frame()["estimate"]).all()


def test_weighted_analyses_have_one_value_a_subject():
    results = assay(0.3)
    study = PULLS.merge(DATA, results)
    first = KEY.merge(results).drop_duplicates("id")[["id", "marker"]]
    fits = [
        tp.CoxPH.from_formula(FORMULA, data, DESIGN).fit()
        for data in (study, DATA.merge(first, how="left"))
    ]
    assert_allclose(*(fit.params for fit in fits))


@pytest.mark.parametrize("dtype", [object, "category", bool])
def test_labels_follow_the_batch_too(dtype):
    results = assay(0.3)
    high = results["marker"] > 0
    results["level"] = high if dtype is bool else high.map({True: "high", False: "low"})
    members = DESIGN.sets.merge(PULLS.merge(DATA, results)).astype({"level": dtype})
    fits = [conditional("case ~ level", d, groups="set").fit() for d in (members, by_hand(results))]
    assert_allclose(*(fit.params for fit in fits))


def test_a_member_whose_aliquot_failed_is_left_out_of_that_set_alone():
    results = assay(0.3)
    once = specimens()[specimens()["id"].duplicated()].drop_duplicates("id")
    firsts = specimens().drop_duplicates("id")["code"]
    batches = DESIGN.sets.merge(KEY, on="id").groupby(["set", "batch"]).size() == 4
    shared = batches.groupby("set").sum().gt(1)
    twice = specimens()["code"][specimens()["set"].map(shared)]
    failed = results["code"].isin(set(once["code"]) - {*firsts, *twice})
    members = by_hand(results[~failed])
    expected = conditional("case ~ marker + z", members, groups="set").fit()
    assert expected.facts["Sets with no case, left out"] > 0
    for returned in (results[~failed], results.assign(marker=results["marker"].mask(failed))):
        study = PULLS.merge(DATA, returned)
        for arguments, options in [
            ((FORMULA, study, DESIGN), {}),
            (("case ~ marker + z + strata(sex)", DESIGN.sets.merge(study)), SETS),
        ]:
            count = len(specimens()) - len(members)
            with pytest.warns(tp.MissingDataWarning, match=f"Left out {count} members"):
                fit = conditional(*arguments, **options).fit()
            assert_allclose([fit.params, fit.bse], [expected.params, expected.bse])
            with pytest.raises(ValueError, match=r"aliquot failed.*CoxPH"):
                fit.absolute_risk(PROFILE, 6)


def test_sets_that_no_batch_held_are_counted():
    study = PULLS.merge(DATA, assay()).dropna()
    fit = conditional("event ~ marker", study, groups="site").fit()
    plain = conditional("event ~ marker", study[[*DATA, "marker"]], groups="site").fit()
    assert_allclose(fit.params, plain.params)
    assert "3 sets that no batch held whole" in " ".join(fit.notes)


COMPUTED = {
    "exp": lambda d: d.assign(new=np.exp(d["marker"])),
    "flag": lambda d: d.assign(new=d["marker"] > 0),
    "thirds": lambda d: d.assign(
        new=pd.qcut(d["marker"], 3, ["low", "mid", "high"]).astype(object)
    ),
    "renamed": lambda d: d.rename(columns={"marker": "new"}),
}


@pytest.mark.parametrize("change", COMPUTED)
def test_a_column_computed_after_the_merge_is_refused(change):
    study = COMPUTED[change](PULLS.merge(DATA, assay()))
    with pytest.raises(ValueError, match=r"'new' follows 'marker'.*before PullList\.merge"):
        conditional("Surv(time, event) ~ new", study, DESIGN)
    with pytest.raises(ValueError, match="'new' follows 'marker'"):
        conditional("case ~ new", DESIGN.sets.merge(study), groups="set")


def test_other_changes_after_the_merge():
    study = PULLS.merge(DATA, assay())
    with pytest.raises(ValueError, match="'marker' has changed since it was merged"):
        conditional(FORMULA, study.assign(marker=study["marker"] / 2), DESIGN)
    with pytest.raises(ValueError, match=r"not as PullList\.merge wrote it"):
        conditional(FORMULA, study.assign(aliquots_of_marker="two"), DESIGN)
    with pytest.warns(tp.BatchWarning, match="'ratio' varies only among the assayed"):
        conditional(f"{FORMULA} + ratio", study.eval("ratio = marker / bmi"), DESIGN)
    assert not conditional("Surv(time, event) ~ z", study, DESIGN).aliquot_notes


LATER = KEY.index[KEY.duplicated("id")]


def test_a_word_in_place_of_another_aliquots_value_is_a_failed_assay():
    results = assay().astype({"marker": object})
    fits = []
    for failed in ("QNS", None):
        results.loc[LATER[:5], "marker"] = failed
        with pytest.warns(tp.MissingDataWarning, match="failed in that set's batch"):
            fits.append(conditional(FORMULA, PULLS.merge(DATA, results), DESIGN).fit().params)
    assert_allclose(*fits)


def test_a_code_in_a_further_aliquot_is_named():
    results = assay().assign(qc="pass")
    results.loc[LATER[:1], ["marker", "qc"]] = [999, "fail"]
    with pytest.warns(tp.BatchWarning, match="'qc' = 'fail'.*empty them"):
        study = PULLS.merge(DATA, results)
    assert study["marker"].max() < 999
    with pytest.warns(tp.InfluenceWarning, match="'marker' is 999"):
        conditional(FORMULA, study, DESIGN).fit()


def test_other_ways_to_fit_the_sets_do_not_mix_batches():
    members = DESIGN.sets.merge(PULLS.merge(DATA, assay()), on="id")
    with pytest.raises(ValueError, match="Use ConditionalLogit with the same strata"):
        tp.CoxPH.from_formula("Surv(set_time, case) ~ marker + strata(set)", members)
    as_in_r = conditional("case ~ marker + z + strata(set)", members).fit()
    assert_allclose(
        as_in_r.params, conditional(FORMULA.replace("marker", "x"), DATA, DESIGN).fit().params
    )
    scores = PULLS.merge(DATA, assay().assign(marker=lambda d: 1 * (d["marker"] > 0)))
    with pytest.raises(ValueError, match="'score' follows 'marker'"):
        conditional("Surv(time, event) ~ score", scores.rename(columns={"marker": "score"}), DESIGN)


def test_a_marker_per_sd_of_the_non_cases():
    study = PULLS.merge(DATA, assay())
    scaled = conditional(
        "Surv(time, event) ~ I(marker / sd(marker[event == 0])) + z", study, DESIGN
    )
    assert_allclose(scaled.fit().tvalues, conditional(FORMULA, study, DESIGN).fit().tvalues)
