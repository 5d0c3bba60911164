"""Seeded replicates, run through joblib with a progress bar."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from twophase._support.messages import check_count

Seed = int | np.integer | np.random.SeedSequence | np.random.Generator | None
Outcome = TypeVar("Outcome")

MAX_REPLICATES = 10_000_000
_BATCHES_PER_WORKER = 16
_LARGEST_BATCH = 50


def draw_entropy(rng: Seed) -> int:
    """Draw the number that determines every replicate's random stream."""
    return int(np.random.default_rng(rng).integers(2**63))


def replicate_rng(entropy: int, number: int) -> np.random.Generator:
    """Return one replicate's own generator, the same whichever worker runs it."""
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(number,)))


def check_replicates(name: str, count: int, minimum: int = 2) -> int:
    """Return a number of replicates that is within the size limit."""
    if check_count(name, count, minimum) > MAX_REPLICATES:
        raise ValueError(f"{name} is {count:,}; the limit is {MAX_REPLICATES:,}.")
    return int(count)


def run_replicates(
    task: Callable[[np.random.Generator], Outcome],
    numbers: Sequence[int],
    entropy: int,
    *,
    n_jobs: int | None = None,
    progress: bool | None = None,
    label: str = "replicates",
) -> Iterator[Outcome]:
    """Yield ``task(rng)`` for each replicate number, in order.

    ``n_jobs=None`` follows ``joblib.parallel_config``. ``progress=None`` shows a bar once a run
    has lasted a second.
    """
    # Imported here because they add 60 ms to the import of the package.
    import joblib
    from tqdm.auto import tqdm

    workers = joblib.effective_n_jobs(n_jobs)
    # A task carries its data, so it is sent once per batch rather than once per replicate.
    size = 1 if workers == 1 else len(numbers) // (workers * _BATCHES_PER_WORKER)
    size = min(max(size, 1), _LARGEST_BATCH)
    batches = joblib.Parallel(n_jobs=n_jobs, return_as="generator")(
        joblib.delayed(_run_batch)(task, numbers[start : start + size], entropy)
        for start in range(0, len(numbers), size)
    )
    delay = 0 if progress else 1
    with tqdm(total=len(numbers), desc=label, disable=progress is False, delay=delay) as bar:
        for outcomes in batches:
            yield from outcomes
            bar.update(len(outcomes))


def _run_batch(
    task: Callable[[np.random.Generator], Outcome], numbers: Sequence[int], entropy: int
) -> list[Outcome]:
    return [task(replicate_rng(entropy, number)) for number in numbers]
