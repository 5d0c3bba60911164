"""A replicate of the risk-prediction paper's simulation beside R, and the gain from a second worker.

The second part is timed by the wall clock, so it needs two idle cores.
"""

import argparse
import time
import warnings
from functools import partial

import pandas as pd
from numpy.testing import assert_allclose

import twophase as tp
from docs.examples import paper_risk_prediction as paper
from tests.benchmarks.harness import best_time, report, run_r

COHORTS = partial(paper.make_cohort, 0.2)

PEER = """
make_cohort <- function(n = 6550) {
  d <- data.frame(id = 1:n, age = rnorm(n, 42.8, 4.11), menarche = rnorm(n, 12.5, 1.53),
    biopsy = rbinom(n, 1, 0.162), pregnancy = rbinom(n, 1, 0.591), relative = rbinom(n, 1, 0.164),
    white = rbinom(n, 1, 0.632), marker = rnorm(n))
  eta <- drop(as.matrix(d[-1]) %*% c(0.028, -0.034, 0.431, -0.105, 0.541, 0.347, 0.2))
  onset <- (rexp(n) * exp(-eta))^(1 / 0.929) / 0.002
  end <- pmin(rexp(n, 0.044), 25)
  group <- findInterval(d$age, quantile(d$age, 1:3 / 4))
  cbind(d, time = pmin(onset, end), event = as.integer(onset <= end), years = round(d$age),
        age_group = group, older = group > 1)
}
terms <- c("age", "menarche", "biopsy", "pregnancy", "relative", "white", "marker")
model <- reformulate(terms, quote(Surv(time, event)))
samuelsen <- function(time, event) {
  order <- order(time); others <- rev(seq_along(time)) - 1
  p <- numeric(length(time))
  p[order] <- 1 - cumprod(1 - event[order] / pmax(others, 1))
  ifelse(event == 1, 1, p)
}
analyse <- function(d) {
  fits <- list("full cohort" = coxph(model, d)); samples <- list()
  d$cell <- 1 + 2 * d$white + (d$age_group > 1)
  pick <- function(ids) sample(ids, round(0.12 * length(ids)))
  samples$unstratified <- d$sub <- d$id %in% pick(d$id)
  methods <- c(prentice = "Prentice", "self-prentice" = "SelfPrentice", "lin-ying" = "LinYing")
  for (name in names(methods))
    fits[[name]] <- cch(model, d[d$sub | d$event, ], ~sub, ~id, cohort.size = nrow(d),
                        method = methods[[name]])
  samples$stratified <- d$sub <- d$id %in% unlist(lapply(split(d$id, d$cell), pick))
  methods <- c("borgan-i" = "I.Borgan", "borgan-ii" = "II.Borgan")
  for (name in names(methods))
    fits[[name]] <- cch(model, d[d$sub | d$event, ], ~sub, ~id, ~cell, table(d$cell), methods[[name]])
  matching <- list("no matching" = 0 * d$id, race = d$white,
    "race and age group" = d$white + 2 * d$age_group, fine = d$white + 2 * d$years)
  for (name in names(matching)) {
    d$cell <- matching[[name]]
    sets <- suppressWarnings(ccwc(exit = time, fail = event, match = cell, data = d, silent = TRUE))
    samples[[name]] <- list(set = sets$Set, id = sets$Map - 1, case = sets$Fail)
    own <- setdiff(terms, switch(name, "no matching" = NULL, fine = c("white", "age"), "white"))
    fits[[paste0("conditional, ", name)]] <- clogit(
      reformulate(c(own, "strata(Set)"), "Fail"), cbind(sets[c("Set", "Fail")], d[sets$Map, own]))
    d$w <- 1 / unsplit(Map(samuelsen, split(d$time, d$cell), split(d$event, d$cell)), d$cell)
    fits[[paste0("weighted, ", name)]] <- coxph(
      model, d[d$event | d$id %in% d$id[sets$Map], ], weights = w, robust = TRUE)
  }
  list(samples = samples, params = lapply(fits, function(fit) unname(coef(fit))),
       bse = lapply(fits, function(fit) unname(sqrt(diag(fit$var)))))
}
set.seed(1)
answer(found = analyse(cohort), time = best_time(function() analyse(make_cohort()), budget = 6))
"""


def compare_answers(cohort, found):
    """Fit the samples that R drew."""
    samples, designs = found["samples"], {}
    for name, (strata, _) in paper.CASE_COHORT.items():
        designs[name] = tp.CaseCohort(cohort, "event", pd.Series(samples[name]), strata)
    for name, match in paper.MATCHING.items():
        sets = pd.DataFrame(samples[name])
        alone = cohort.index[cohort["event"] == 1].difference(sets["id"][sets["case"] == 1])
        # ccwc drops a case that has no eligible control.
        sets = pd.concat([sets, pd.DataFrame({"set": -1 - alone, "id": alone, "case": 1})])
        designs[name] = tp.NestedCaseControl(cohort, "time", "event", match=match, sets=sets)
    for name, fit in paper.fit_samples(cohort, designs).items():
        assert_allclose(fit.params, found["params"][name], atol=1e-5, err_msg=name)
        # R's weighted fits have the sandwich, which is a little above Samuelsen's variance.
        tolerance = 0.25 if name.startswith("weighted") else 0.005
        assert_allclose(fit.bse, found["bse"][name], rtol=tolerance, err_msg=name)


def simulate(replicates, n_jobs=1):
    analyses = {"paper": paper.fit_all}
    return tp.simulate(COHORTS, analyses, None, replicates, 1, n_jobs, progress=False)


def one_replicate():
    cohort = COHORTS(1)
    r = run_r(["survival", "Epi"], PEER, cohort=cohort)
    if r:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tp.WeightWarning)  # fine matching leaves some no chance
            compare_answers(cohort, r["found"])
    ours = best_time(lambda: simulate(10), budget=4) / 10
    report("a cohort of 6,550, 6 samples, 14 fits", ours, "survival and Epi", r and r["time"], 15)


def throughput(replicates=500):
    seconds, results = [], []
    for n_jobs in (1, 2):
        start = time.perf_counter()
        results.append(simulate(replicates, n_jobs).estimates)
        seconds.append(time.perf_counter() - start)
    pd.testing.assert_frame_equal(*results, check_exact=True)
    gain = seconds[0] / seconds[1]
    print(
        f"{replicates} replicates: {seconds[0]:.1f} s on one worker, {seconds[1]:.1f} s on two, their "
        f"start included   {gain:.2f}x (target 1.7x, {'met' if gain >= 1.7 else 'MISSED'})"
    )


if __name__ == "__main__":
    parts = {"replicate": one_replicate, "throughput": throughput}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), help="run one part")
    only = parser.parse_args().only
    for name, part in parts.items():
        if only in (None, name):
            part()
