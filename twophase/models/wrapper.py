"""Results as users get them, with labels on the estimates; and their files."""

from __future__ import annotations

import io
import os
import pickle
from pathlib import Path
from typing import IO, Any, ClassVar

from statsmodels.base.model import LikelihoodResultsWrapper

from twophase._inputs.own_code import OwnCode
from twophase._storage.files import write_atomically
from twophase._storage.stored import Stored
from twophase._support.messages import some
from twophase.models.hypotheses import WaldTests
from twophase.protocols.risk_model import RiskModel


class Fit(Stored, WaldTests, RiskModel):
    """What a model and the wrapper need of any results."""

    def wrapped(self) -> ResultsWrapper:
        """Return the results as users get them, with labels on the estimates."""
        return ResultsWrapper(self)

    def report_far_rows(self) -> None:
        """Warn of a few rows that can decide the fit."""
        raise NotImplementedError

    def describe_search(self) -> str:
        """Say how the search for the estimates ended."""
        raise NotImplementedError

    def remove_data(self) -> None:
        """Drop everything that is about single subjects."""
        raise NotImplementedError


class ResultsWrapper(Stored, LikelihoodResultsWrapper, tag="labelled fit"):
    """Results with labels on the estimates. Every attribute of the results is reached through it."""

    _renamed: ClassVar[dict[str, str]] = {"fit": "_results"}

    _results: Fit
    _transient = ("__doc__",)
    # Values by row are labelled already, like the user's frame.
    _wrap_attrs: ClassVar[dict[str, str]] = {
        name: how for name, how in LikelihoodResultsWrapper._wrap_attrs.items() if how != "rows"
    }
    _wrap_methods: ClassVar[dict[str, str]] = {"conf_int": "columns"}

    def cov_params(self, r_matrix: Any = None, column: Any = None, *more: Any, **named: Any) -> Any:
        """Return the labelled covariance of the estimates, or an array for some of them."""
        covariance = self._results.cov_params(r_matrix, column, *more, **named)
        whole = r_matrix is None and column is None
        return self.model.data.wrap_output(covariance, "cov") if whole else covariance

    def _restored(self) -> None:
        self.__doc__ = self._results.__doc__

    def __repr__(self) -> str:
        return f"<{type(self._results).__name__}: {self._results.model.formula or 'from arrays'}>"

    @classmethod
    def load(cls, fname: str | os.PathLike[str] | IO[bytes]) -> ResultsWrapper:
        """Reopen results, as ``load_results`` does."""
        return load_results(fname)

    def save(self, fname: str | os.PathLike[str] | IO[bytes], remove_data: bool = False) -> None:
        """Pickle the results, for ``load``. ``remove_data`` applies to the file alone."""
        results = self._results
        if remove_data:
            results._fields()  # so that the copy does not have to fit again
            results = results._replace()
            results.remove_data()
        try:
            content = pickle.dumps(results.wrapped(), protocol=4)
        except (AttributeError, pickle.PicklingError) as error:
            raise TypeError(
                f"The fit cannot be saved: {error}. Define your own class at the top of a module."
            ) from error
        if isinstance(fname, (str, os.PathLike)):
            write_atomically(fname, content)
        else:
            fname.write(content)


def load_results(path: str | os.PathLike[str] | IO[bytes]) -> ResultsWrapper:
    """Reopen results that were written by ``fit.save(path)``.

    The file is a pickle, as in statsmodels, so open only files that you trust.
    """
    is_path = isinstance(path, (str, os.PathLike))
    stream = io.BytesIO(Path(path).expanduser().read_bytes()) if is_path else path  # type: ignore[arg-type]
    name = path if is_path else "The file"
    unpickler = _Unpickler(stream)  # type: ignore[arg-type]
    try:
        fit = unpickler.load()
    except Exception as error:  # pickle's documentation allows any
        if unpickler.missing:
            raise ValueError(
                f"{name} needs {some(unpickler.missing)}. Define or import that, and open it again."
            ) from error
        if isinstance(error, ValueError) and not isinstance(error, UnicodeError):
            raise
        raise ValueError(f"{name} is not a saved fit, or is damaged ({error!r}).") from error
    if not isinstance(fit, ResultsWrapper):
        raise ValueError(f"{name} does not hold a fit.")
    return fit


class _Unpickler(pickle.Unpickler):
    """Opens a file that names a function which is not defined here, as format 1 may."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.missing: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (AttributeError, ImportError):
            self.missing.append(f"{module}.{name}")
            return OwnCode(name, f"{module}.{name}")
