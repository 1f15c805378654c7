"""The result of `exact`, `fit` and `nuts`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from ..reading.batches import Batches
from ..reading.call import Call
from ..reading.fingerprint import reopen, watched_alone
from ..reading.indices import require_valid_indices
from ..reading.linear import Stack
from ..reading.partitions import Partitions
from ..reading.structure import Structure, read
from ..reading.watch import Watch
from .conjugate import Conjugate
from .conjugate_prediction import predict_batch
from .conjugate_probes import check_closed_form
from .format_1 import upgraded
from .prediction import BySite, Prediction
from .solution import Solution
from .stream import checked_rows, rows_of, start

if TYPE_CHECKING:
    import pandas as pd
    from xarray import DataTree

FORMAT = 2  # of pickles


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A fitted model. It is immutable: `update` and `forget` return a new one.

    Attributes:
        method: how it was computed.
        structure: which sites were solved exactly, and why; None for plain NUTS.
    """

    solution: Solution
    _batches: Batches
    method: str
    structure: Structure | None = None
    _has_rows: bool = True

    def __reduce__(self) -> tuple:
        parts = (self.solution, self._batches, self.method, self.structure, self._has_rows)
        fingerprint = self._watch.fingerprint
        return restore, (FORMAT, type(self), *parts, fingerprint and fingerprint.stored())

    @cached_property
    def mean(self) -> Mapping[str, np.ndarray]:
        """Posterior means by site, deterministic sites included."""
        return BySite(self._sites, lambda site: self.solution.mean(self._known(site)))

    @cached_property
    def std(self) -> Mapping[str, np.ndarray]:
        """Posterior standard deviations by site."""
        return BySite(self._sites, lambda site: self.solution.std(self._known(site)))

    @property
    def log_evidence(self) -> float | None:
        """log p(data), with a flat prior counted as density 1. None where NUTS was used."""
        return self.solution.log_evidence

    @property
    def log_evidence_error(self) -> float | None:
        """The Monte Carlo standard error of `log_evidence`; zero for a closed form."""
        return self.solution.log_evidence_error

    def cov(self, site: str) -> np.ndarray:
        """The covariance matrix of a site's flattened entries."""
        return self.solution.cov([self._known(site)])

    def sample(self, n: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Joint draws by site, each of shape (n, ...)."""
        from .replay import replay

        if not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n is {n!r}; give the number of draws, a positive integer.")
        self._watch.doubt()
        draws = self.solution.sample(n, seed)
        derived = [self._known(site) for site in self._sites if site not in draws]
        return draws | replay(self._batches.first, draws, derived)

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """The predictive distribution for new arguments, or with none, for the fitted ones.

        Settings that the fit was given need not be repeated, and the observations are left out.
        """
        self._watch.doubt()
        return self._predict(args, kwargs).preceded_by(self._watch.doubt)

    def _predict(self, args: tuple, kwargs: dict[str, Any]) -> Prediction:
        if not args and not kwargs:
            require_valid_indices(self.call, predicting=True)
            return self.solution.predict(self.call)
        if parts := Partitions.among(args, kwargs):
            from .lazy_prediction import predict

            return predict(self, parts)
        call = self._batches.bind(args, kwargs)
        if isinstance(self.solution, Conjugate):
            return predict_batch(self.solution, self._batches, call)
        call = self._batches.for_prediction(call)
        call.require_finite(excuse_missing=False)
        at = {site: draws[0] for site, draws in self.solution.sample(1, 0).items()}
        self._batches.check(call, predicting=True, at=at)
        return self.solution.predict(call)

    def update(self, *args: Any, **kwargs: Any) -> Posterior:
        """The posterior given one more row or batch. The prior counts once."""
        # Whoever rebinds a name between two updates may mean it, so here that is not undone.
        self._watch.doubt(as_it_is_now=True)
        solution, batches = self._closed_form("update"), self._stream
        batches.first.watch.doubt(as_it_is_now=True)
        call = batches.bind(args, kwargs)
        if batches.is_empty(call):
            return self
        if batches.is_empty(batches.first):  # priors that follow the data have waited for some
            call.watch.settle(call.model)
            batches = Batches(replace(call, watch=Watch()))
            solution = start(read(batches.first), batches)
            check_closed_form(solution, solution)
            return Posterior(solution, batches, self.method, self.structure).without_rows(
                solution.data
            )
        data = solution.data.merged(rows_of(solution, batches, call))
        return self.without_rows(data)

    def forget(self, factor: float) -> Posterior:
        """The posterior with the likelihood of all data so far raised to `factor`, in [0, 1]."""
        solution = self._closed_form("forget")
        if not 0 <= factor <= 1:
            raise ValueError(
                f"factor is {factor!r}; give the share of the data's weight to keep, from 0 to 1."
            )
        self._watch.doubt()
        return self.without_rows(solution.data.discounted(factor))

    def summary(self, **options: Any) -> pd.DataFrame:
        """One row for each parameter, under ArviZ's column names."""
        from ..diagnostics.summary import summary

        self._watch.doubt()
        return summary(self, **options)

    def loo(self, *args: Any, **kwargs: Any) -> Any:
        """Leave-one-out values, as ArviZ's `ELPDData`. After a stream, pass all its rows."""
        from ..diagnostics.loo import loo

        return loo(self, self.fitted_call(*args, **kwargs))

    def to_arviz(self, **options: Any) -> DataTree:
        """A labelled DataTree."""
        from ..diagnostics.datatree import to_arviz

        self._watch.doubt()
        return to_arviz(self, **options)

    def __repr__(self) -> str:
        from ..diagnostics.summary import posterior_text

        return posterior_text(self)

    def _repr_html_(self) -> str:
        from ..diagnostics.summary import posterior_html

        return posterior_html(self)

    # The rest serves the diagnostics, and is not public.

    @property
    def call(self) -> Call:
        """The model on the fitted rows."""
        if not self._has_rows:
            raise ValueError(
                "this needs the rows, which a posterior from update, forget or Dask does not keep. "
                "Pass them again, as in post.loo(X, y)."
            )
        self._batches.first.require_unchanged()
        self._watch.doubt()
        self._watch.settle(self._batches.first.model)
        return self._batches.first

    def fitted_call(self, *args: Any, **kwargs: Any) -> Call:
        """The model on the fitted rows, which may be given again."""
        if not args and not kwargs:
            return self.call
        self._watch.doubt()
        solution, call = (
            self._closed_form("passing the rows again"),
            self._batches.bind(args, kwargs),
        )
        given, point = (
            checked_rows(solution, call),
            np.append(solution.solved.point[:-1] * 1.001, 1),
        )
        pairs = [
            (given.counts, solution.data.counts),
            (given.squares(point), solution.data.squares(point)),
        ]
        if not all(np.allclose(*pair, rtol=1e-6, atol=0) for pair in pairs):
            raise ValueError(
                f"these {given.counts.sum():g} observations are not the "
                f"{solution.data.counts.sum():g} that were fitted. Pass every row of the stream; "
                "after forget(), no rows match."
            )
        return call

    @cached_property
    def _sites(self) -> tuple[str, ...]:
        derived = self.solution.deterministic
        if derived and not self._has_rows:
            derived = tuple(site for site in derived if site in self._batches.fixed_sites)
        return self.solution.latent + derived

    def without_rows(self, data: Stack, method: str = "exact (streamed)") -> Posterior:
        """The closed form with these data, which keeps only a few of the first rows."""
        batches = self._stream
        solution = self._closed_form("a stream").with_data(data, batches.first)
        return Posterior(solution, batches, method, self.structure, False)

    @property
    def _watch(self) -> Watch:
        return self._batches.first.watch

    @property
    def _stream(self) -> Batches:
        """The pattern for new batches."""
        return self._few_rows if self._has_rows else self._batches

    @cached_property
    def _few_rows(self) -> Batches:
        reduced = self._batches.reduced
        if reduced is self._batches or self._watch.fingerprint is None:
            return reduced
        return Batches(watched_alone(reduced.first), reduced.row_keys)

    def _known(self, site: str) -> str:
        if site not in self._sites:
            raise KeyError(f"no site named {site!r}; the sites are {list(self._sites)}")
        self._watch.doubt()
        if self._has_rows and site in self.solution.deterministic:
            self._batches.first.require_unchanged()
        return site

    def _closed_form(self, what: str) -> Conjugate:
        if not isinstance(self.solution, Conjugate):
            raise ValueError(
                f"{what} needs a closed form, and this posterior is from {self.method}. Fit again "
                "on all the rows."
            )
        return self.solution


def restore(version: int, kind: type[Posterior], *parts: Any) -> Posterior:
    """What a pickle calls. Its name and place are part of the stored format."""
    if version > FORMAT:
        raise ValueError(
            f"this posterior was stored in format {version} by a later release; upgrade "
            "numpyro-exact."
        )
    if version == 1:
        return kind(*upgraded(*parts))
    posterior = kind(*parts[:-1])
    if parts[-1] is not None:
        reopen(posterior._batches.first, parts[-1])
    return posterior
