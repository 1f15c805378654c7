"""A solution tied to the model and the rows that it was fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..errors import require_counts
from ..model.batches import Batches
from ..model.call import Call
from ..model.fingerprint import watched_alone
from ..model.indices import require_valid_indices
from ..model.replay import replay
from ..model.structure import Structure, read
from ..model.watch import Watch
from ..rows.rows import Rows
from .closed_form import ClosedForm
from .conjugate_probes import check_closed_form
from .prediction import BySite, Predictive
from .solution import Solution
from .solve import closed_form_of
from .stream import checked_rows, rows_of


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """All of a `Posterior` but its diagnostics and its storage, which are built on this.

    Attributes:
        method: how it was computed.
        structure: which sites were solved exactly, and why; None for plain NUTS.
        has_rows: whether `batches` holds all the fitted rows, or only a few as a pattern.
    """

    solution: Solution
    batches: Batches
    method: str
    structure: Structure | None = None
    has_rows: bool = True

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
        """The Monte Carlo standard error of `log_evidence`, or in a closed form its rounding."""
        return self.solution.log_evidence_error

    def cov(self, site: str) -> np.ndarray:
        """The covariance matrix of a site's flattened entries."""
        return self.solution.cov([self._known(site)])

    def sample(self, n: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Joint draws by site, each of shape (n, ...)."""
        require_counts(n=n)
        self.doubt_the_model()
        draws = self.solution.sample(n, seed)
        derived = [self._known(site) for site in self._sites if site not in draws]
        return draws | replay(self.batches.first, draws, derived)

    def update(self, *args: Any, **kwargs: Any) -> Self:
        """The posterior given one more row or batch. The prior counts once."""
        # Whoever rebinds a name between two updates may mean it, so here that is not undone.
        self._watch.doubt(as_it_is_now=True)
        solution, batches = self._closed_form("update"), self._stream
        batches.first.watch.doubt(as_it_is_now=True)
        call = batches.bind(args, kwargs)
        if batches.is_empty(call):
            return self
        if batches.is_empty(batches.first):  # priors that follow the data have waited for some
            call.watch.verify(call.model)
            batches = Batches(replace(call, watch=Watch()))
            solution = closed_form_of(read(batches.first), batches)
            check_closed_form(solution, solution)
            return type(self)(solution, batches, self.method, self.structure).without_rows(
                solution.data
            )
        data = solution.data.merged(rows_of(solution, batches, call))
        return self.without_rows(data)

    def forget(self, factor: float) -> Self:
        """The posterior with the likelihood of all data so far raised to `factor`, in [0, 1]."""
        solution = self._closed_form("forget")
        if not 0 <= factor <= 1:
            raise ValueError(
                f"factor is {factor!r}; give the share of the data's weight to keep, from 0 to 1."
            )
        self.doubt_the_model()
        return self.without_rows(solution.data.discounted(factor))

    # The rest serves the package's other parts, and is not public.

    def doubt_the_model(self) -> None:
        """Have the model compared with the fitted one before it is next run."""
        self._watch.doubt()

    def predictive(self, args: tuple, kwargs: Mapping[str, Any]) -> Predictive:
        """For new arguments in memory, or with none, for the fitted ones."""
        if args or kwargs:
            return self.solution.predict(self.batches.bind(args, kwargs), self.batches)
        call = self.call
        require_valid_indices(call, predicting=True)
        return self.solution.predict(call)

    @property
    def layout(self) -> Call:
        """The call that gives the sites their shapes and labels. It may lack most of the rows."""
        return self.batches.first

    @property
    def call(self) -> Call:
        """The model on the fitted rows."""
        if not self.has_rows:
            raise ValueError(
                "this needs the rows, which a posterior from update, forget or Dask does not keep. "
                "Pass them again, as in post.loo(X, y)."
            )
        self.batches.first.require_unchanged()
        self.doubt_the_model()
        self._watch.verify(self.batches.first.model)
        return self.batches.first

    def fitted_call(self, *args: Any, **kwargs: Any) -> Call:
        """The model on the fitted rows, which may be given again."""
        if not args and not kwargs:
            return self.call
        self.doubt_the_model()
        solution, call = (
            self._closed_form("passing the rows again"),
            self.batches.bind(args, kwargs),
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
        if derived and not self.has_rows:
            derived = tuple(site for site in derived if site in self.batches.fixed_sites)
        return self.solution.latent + derived

    def without_rows(self, data: Rows, method: str = "exact (streamed)") -> Self:
        """The closed form with these data, which keeps only a few of the first rows."""
        batches = self._stream
        solution = self._closed_form("a stream").with_data(data, batches.first)
        return type(self)(solution, batches, method, self.structure, False)

    @property
    def _watch(self) -> Watch:
        return self.batches.first.watch

    @property
    def _stream(self) -> Batches:
        """The pattern for new batches."""
        return self._few_rows if self.has_rows else self.batches

    @cached_property
    def _few_rows(self) -> Batches:
        reduced = self.batches.reduced
        if reduced is self.batches or self._watch.fingerprint is None:
            return reduced
        return Batches(watched_alone(reduced.first), reduced.row_keys)

    def _known(self, site: str) -> str:
        if site not in self._sites:
            raise KeyError(f"no site named {site!r}; the sites are {list(self._sites)}")
        self.doubt_the_model()
        if self.has_rows and site in self.solution.deterministic:
            self.batches.first.require_unchanged()
        return site

    def _closed_form(self, what: str) -> ClosedForm:
        if not isinstance(self.solution, ClosedForm):
            raise ValueError(
                f"{what} needs a closed form, and this posterior is from {self.method}. Fit again "
                "on all the rows."
            )
        return self.solution
