"""The result of `Posterior.predict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from ..errors import require_counts
from ..model.containers import is_lazy


class BySite(Mapping[str, np.ndarray]):
    """Read-only arrays by site name, each computed when first read."""

    def __init__(self, sites: Iterable[str], compute: Callable[[str], np.ndarray]) -> None:
        self._sites = tuple(sites)
        self._compute = compute
        self._known: dict[str, np.ndarray] = {}

    def __getitem__(self, site: str) -> np.ndarray:
        if site not in self._known:
            if site not in self._sites:
                raise KeyError(f"no site named {site!r}; the sites are {list(self._sites)}")
            value = self._compute(site)
            if not is_lazy(value):
                value = np.asarray(value, dtype=np.float64).view()
                value.flags.writeable = False
            self._known[site] = value
        return self._known[site]

    def __contains__(self, site: object) -> bool:
        return site in self._sites

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        return repr(dict(self))


class Predictive(Protocol):
    """A predictive distribution, asked one site at a time."""

    @property
    def sites(self) -> Sequence[str]: ...

    def mean(self, site: str) -> np.ndarray: ...

    def std(self, site: str) -> np.ndarray: ...

    def quantiles(self, site: str, levels: np.ndarray) -> np.ndarray:
        """Of shape (levels, *the site's shape)."""

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]: ...


class Prediction:
    """The predictive distribution of observed sites, noise included, and of deterministic ones.

    Attributes:
        mean, std: arrays by site, each computed when it is first read.
    """

    def __init__(self, source: Predictive, on_use: Callable[[], None] = lambda: None) -> None:
        """`on_use` runs before any part is computed, which may be long after `predict`."""

        def used() -> Predictive:
            on_use()
            return source

        self._used = used
        self.mean = BySite(source.sites, lambda site: used().mean(site))
        self.std = BySite(source.sites, lambda site: used().std(site))

    def interval(self, prob: float = 0.9) -> Mapping[str, np.ndarray]:
        """Central intervals by site: `low, high = prediction.interval(0.9)["y"]`."""
        if not 0 < prob < 1:
            raise ValueError(f"prob is {prob!r}; give a probability between 0 and 1, such as 0.9")
        levels = np.array([1 - prob, 1 + prob]) / 2
        return BySite(self.mean, lambda site: self._used().quantiles(site, levels))

    def sample(self, n: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Joint draws by site, each of shape (n, ...)."""
        require_counts(n=n)
        return self._used().sample(n, seed)

    def __repr__(self) -> str:
        return f"Prediction(sites={list(self.mean)})"
