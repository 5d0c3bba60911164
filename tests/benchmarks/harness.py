"""Timing beside the peers. Run one topic as `python -m tests.benchmarks.cox`.

Times are the best of several, in CPU seconds on one thread, from the data frame to the standard
errors. A ratio is shown only after the answers have been compared.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

_R_PRELUDE = """
cpu <- function() sum(proc.time()[1:2])
best_time <- function(run, budget = 2) {
  start <- cpu(); run(); best <- cpu() - start
  calls <- max(1, ceiling(0.1 / max(best, 0.001)))
  if (calls > 1) best <- Inf
  while (cpu() - start < budget) {
    before <- cpu(); for (i in seq_len(calls)) run(); best <- min(best, (cpu() - before) / calls)
  }
  best
}
answer <- function(...) jsonlite::write_json(list(...), "answer.json", digits = NA, auto_unbox = TRUE)
"""


def best_time(run, budget=2.0):
    """Return the least CPU time of calls of `run` that together take about `budget` seconds."""
    best, start = np.inf, time.process_time()
    with threadpool_limits(1):
        while time.process_time() - start < budget:
            before = time.process_time()
            run()
            best = min(best, time.process_time() - before)
    return best


def peak_memory(run):
    """Return the most bytes that `run` holds at once."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run_r(packages, script, **frames):
    """Run R with the frames as variables, and return what it passes to `answer(...)`.

    The script may call `best_time(function() ...)`. Returns None if a package is not installed.
    """
    if shutil.which("Rscript") is None:
        return None
    loads = [f"if (!require({name})) quit(status = 3)" for name in ["jsonlite", *packages]]
    loads += [f'{name} <- read.csv("{name}.csv")' for name in frames]
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in frames.items():
            frame.to_csv(Path(folder, f"{name}.csv"), index=False)
        Path(folder, "peer.R").write_text("\n".join([*loads, _R_PRELUDE, script]))
        one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            ["Rscript", "peer.R"], cwd=folder, env=one_thread, capture_output=True, text=True
        )
        if done.returncode == 3:
            return None
        if done.returncode:
            raise RuntimeError(done.stderr)
        return json.loads(Path(folder, "answer.json").read_text())


def report(work, ours, peer, theirs, target):
    """Print one row; `theirs` is None where the peer is not installed."""
    line = f"{work:<58} {ours * 1e3:>9.2f} ms"
    if theirs is None:
        print(f"{line}   {peer} is not installed", flush=True)
    else:
        verdict = "met" if theirs / ours >= target else "MISSED"
        ratio = f"{theirs / ours:,.1f}x (target {target:,}x, {verdict})"
        print(f"{line}   {peer} {theirs * 1e3:,.1f} ms   {ratio}", flush=True)


def compare_with_ipw(work, run):
    """Print what the default's corrections cost, and return the default's time."""
    rounds = [[best_time(partial(run, name), 1) for name in ("ipw", "weighted")] for _ in range(4)]
    plain, corrected = np.min(rounds, axis=0)
    verdict = "met" if corrected <= 1.5 * plain else "MISSED"
    cost = f"{corrected / plain:.2f} times as long as ipw (at most 1.5, {verdict})"
    print(f"{work + ', corrected':<58} {corrected * 1e3:>9.2f} ms   {cost}", flush=True)
    return corrected
