import os

import joblib
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import twophase as tp
from tests.planning.toy import normal_cohort, sample_mean, sometimes_fails
from twophase._support.parallel import run_replicates

FORMULA = "Surv(time, event) ~ unfavorable + age"


def blas_threads():
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def study(cohort, **options):
    def case_cohort(cohort, rng):
        design = tp.CaseCohort.draw(cohort, "event", 300, id="id", rng=rng)
        return tp.CoxPH.from_formula(FORMULA, cohort, design).fit(
            "bootstrap", replicates=4, rng=rng
        )

    def where(cohort, rng):
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        return {"process": os.getpid(), "threads": max(pool["num_threads"] for pool in pools)}

    analyses = {"case-cohort": case_cohort, "where": where}
    estimates = tp.simulate(
        cohort, analyses, replicates=8, rng=5, progress=False, **options
    ).estimates
    places = estimates[estimates["analysis"] == "where"].groupby("term")["estimate"].agg(set)
    return estimates[estimates["analysis"] != "where"], places


def bootstrap(cohort):
    return (
        tp.CoxPH.from_formula(FORMULA, cohort)
        .fit("bootstrap", replicates=12, rng=3, progress=False)
        .bse
    )


def test_processes_give_the_same_numbers(wilms):
    with joblib.parallel_config("loky", inner_max_num_threads=2):
        estimates, places = study(wilms, n_jobs=2)
    pd.testing.assert_frame_equal(estimates, study(wilms)[0], check_exact=True)
    assert os.getpid() not in places["process"]
    assert places["threads"] == {1}


@pytest.mark.filterwarnings("ignore:Some replicates failed")
def test_threads_give_the_same_numbers_and_restore_the_process():
    def run(**options):
        analyses = {"all": sample_mean, "some": sometimes_fails}
        return tp.simulate(normal_cohort, analyses, replicates=40, rng=1, progress=False, **options)

    with threadpool_limits(2), joblib.parallel_config("threading"):
        before = blas_threads()
        threaded = run(n_jobs=3)
        assert set(run_replicates(lambda rng: blas_threads(), range(6), 0, n_jobs=3)) == {1}
        assert blas_threads() == before
    pd.testing.assert_frame_equal(threaded.estimates, run().estimates, check_exact=True)


def test_a_replicate_is_the_same_alone_or_among_others():
    every = list(run_replicates(np.random.Generator.random, range(6), 7))
    assert list(run_replicates(np.random.Generator.random, [4, 1], 7)) == [every[4], every[1]]
    assert len(set(every)) == 6


def test_a_dask_cluster_gives_the_same_numbers(wilms, tmp_path):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path),
    )
    with cluster, distributed.Client(cluster) as client:
        workers = set(client.run(os.getpid).values())
        with joblib.parallel_config("dask"), distributed.get_task_stream() as stream:
            errors = bootstrap(wilms)
        with joblib.parallel_config("dask"):
            estimates, places = study(wilms, checkpoint=tmp_path / "run.jsonl")
    assert stream.data
    assert places["process"] <= workers
    assert places["threads"] == {1}
    pd.testing.assert_frame_equal(estimates, study(wilms)[0], check_exact=True)
    pd.testing.assert_series_equal(errors, bootstrap(wilms), check_exact=True)
