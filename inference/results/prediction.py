"""The result of `Posterior.predict`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..reading.partitions import is_lazy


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


@dataclass(frozen=True, repr=False)
class Prediction:
    """The predictive distribution of observed sites, noise included, and of deterministic ones."""

    mean: Mapping[str, np.ndarray]
    std: Mapping[str, np.ndarray]
    _quantiles: Callable[[str, np.ndarray], np.ndarray]  # levels (q,) give (q, *site shape)
    _draw: Callable[[int, int], dict[str, np.ndarray]]

    def interval(self, prob: float = 0.9) -> Mapping[str, np.ndarray]:
        """Central intervals by site: `low, high = prediction.interval(0.9)["y"]`."""
        if not 0 < prob < 1:
            raise ValueError(f"prob is {prob!r}; give a probability between 0 and 1, such as 0.9")
        levels = np.array([1 - prob, 1 + prob]) / 2
        return BySite(self.mean, lambda site: self._quantiles(site, levels))

    def sample(self, n: int, seed: int = 0) -> dict[str, np.ndarray]:
        """Joint draws by site, each of shape (n, ...)."""
        return self._draw(n, seed)

    def preceded_by(self, action: Callable[[], Any]) -> Prediction:
        """The same, with `action` run before any part of it is computed."""

        def after(compute: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: action() or compute(*args)

        mean, std = (BySite(part, after(part.__getitem__)) for part in (self.mean, self.std))
        return Prediction(mean, std, after(self._quantiles), after(self._draw))

    def __repr__(self) -> str:
        return f"Prediction(sites={list(self.mean)})"
