"""Seeded replicates, run through joblib with a progress bar."""

from __future__ import annotations

import io
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from twophase._storage.stored import Stored
from twophase._support.messages import check_count

Seed = int | np.integer | np.random.SeedSequence | np.random.Generator | None
Outcome = TypeVar("Outcome")

MAX_REPLICATES = 1_000_000
_ROUND = 32  # replicates for each worker


class _ThreadState(threading.local):
    on_worker: bool | None = None  # None outside a replicate
    parcel: _Parcel | None = None


_this_thread = _ThreadState()


def draw_entropy(rng: Seed) -> int:
    """Draw the number that determines every replicate's random stream."""
    return int(np.random.default_rng(rng).integers(2**63))


def replicate_rng(entropy: int, number: int) -> np.random.Generator:
    """Return one replicate's own generator, the same whichever worker runs it."""
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(number,)))


def check_replicates(name: str, count: int, minimum: int = 2) -> int:
    """Return a number of replicates that is within the size limit."""
    return check_count(name, count, minimum, MAX_REPLICATES)


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _one_blas_thread() -> AbstractContextManager[Any]:
    return _thread_pools().limit(limits=1)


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
    has lasted a second. A run inside a replicate shows no bar, and stays on its worker.

    Every replicate has one BLAS thread, even with one worker, so that workers do not compete for
    cores and sums are rounded in the same way for any ``n_jobs``.
    """
    from tqdm.auto import tqdm  # here, like joblib, since they add 60 ms to the package's import

    on_worker = _this_thread.on_worker
    hidden = progress is False or on_worker is not None
    bar = tqdm(total=len(numbers), desc=label, disable=hidden, delay=0 if progress else 1)
    # Some libraries take their limit from each thread, and others only from the calling one.
    with bar, _one_blas_thread():
        outcomes: Iterator[Outcome]
        if on_worker:
            outcomes = (_run(task, entropy, number, True) for number in numbers)
        else:
            outcomes = _through_joblib(_Parcel(task), numbers, entropy, n_jobs)
        for outcome in outcomes:
            yield outcome
            bar.update()


def _through_joblib(
    parcel: _Parcel, numbers: Sequence[int], entropy: int, n_jobs: int | None
) -> Iterator[Any]:
    import joblib

    try:
        parallel = joblib.Parallel(n_jobs=n_jobs, return_as="generator")
    except ValueError:  # a backend that returns only lists, as "multiprocessing" does
        parallel = joblib.Parallel(n_jobs=n_jobs)
    workers = joblib.effective_n_jobs(parallel.n_jobs)
    calls = (joblib.delayed(_run)(parcel, entropy, number, workers > 1) for number in numbers)
    if parallel.return_generator:
        yield from parallel(calls)
        return
    with parallel:  # in rounds, so that the bar and any checkpoint keep up
        while batch := list(islice(calls, _ROUND * workers)):
            yield from parallel(batch)


def _run(
    task: Callable[[np.random.Generator], Outcome], entropy: int, number: int, on_worker: bool
) -> Outcome:
    before = _this_thread.on_worker
    _this_thread.on_worker = on_worker
    try:
        with _one_blas_thread():
            return task(replicate_rng(entropy, number))
    finally:
        _this_thread.on_worker = before


class _Parcel:
    """A task with its data, pickled once for a run and unpickled once by each worker."""

    def __init__(self, task: Callable[[np.random.Generator], Any]) -> None:
        self.task, self.token = task, uuid.uuid4().hex

    def __call__(self, rng: np.random.Generator) -> Any:
        return self.task(rng)

    @cached_property
    def content(self) -> np.ndarray:
        """The pickle as an array, which joblib maps into its workers' memory if it is large."""
        import cloudpickle

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, Stored):  # whole, unlike a saved file
                    return value._from_state, (value._state(),)
                return super().reducer_override(value)

        stream = io.BytesIO()
        Pickler(stream).dump(self.task)
        return np.frombuffer(stream.getvalue(), dtype=np.uint8)

    def __sizeof__(self) -> int:
        return len(self.content)  # Dask sends a large argument once, and not with every batch

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpack, (self.token, self.content)


def _unpack(token: str, content: np.ndarray) -> _Parcel:
    parcel = _this_thread.parcel
    if parcel is None or parcel.token != token:
        parcel = _this_thread.parcel = _Parcel(pickle.loads(content.data))
        parcel.token = token
    return parcel
