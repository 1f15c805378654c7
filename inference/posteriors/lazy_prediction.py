"""Predictions for Dask data, as Dask arrays that are computed a partition at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from ..model.partitions import Partitions
from ..model.replay import simulate
from .fitted import Fitted

_LEADING_ROWS = 1000  # that are predicted at once, so that a mismatch is reported before any work

Read = Callable[[Fitted, int, tuple, dict[str, Any]], np.ndarray]


class ByPartition:
    """The predictive distribution of the sites that have one entry a row."""

    def __init__(self, post: Fitted, parts: Partitions) -> None:
        self._post, self._parts, batches = post, parts, post.batches
        args, kwargs = parts.arguments(parts.head(_LEADING_ROWS))
        post.predictive(args, kwargs)
        call = batches.for_prediction(batches.bind(args, kwargs))
        self._shapes = {
            name: site.shape[1:]
            for name, site in call.sites.items()
            if site.kind != "factor"
            and site.shape
            and name not in (*post.solution.latent, *batches.fixed_sites)
        }
        self.sites = list(self._shapes)

    def mean(self, site: str) -> Any:
        return self._gather(site, partial(_ask, "mean", (site,)))

    def std(self, site: str) -> Any:
        return self._gather(site, partial(_ask, "std", (site,)))

    def quantiles(self, site: str, levels: np.ndarray) -> Any:
        return self._gather(site, partial(_ask, "quantiles", (site, levels)), len(levels))

    def sample(self, n: int, seed: int) -> dict[str, Any]:
        return {site: self._gather(site, partial(_draws, site, n, seed), n) for site in self.sites}

    def _gather(self, site: str, read: Read, *leading: int) -> Any:
        shape = self._shapes[site]
        blocks = self._parts.map(partial(_block, self._post, read, (*leading, 0, *shape)))
        pairs = zip(blocks, self._parts.lengths, strict=True)
        arrays = [da.from_delayed(b, (*leading, n, *shape), np.float64) for b, n in pairs]
        return da.concatenate(arrays, len(leading))


def _block(
    post: Fitted, read: Read, empty: tuple, number: int, args: tuple, kwargs: dict
) -> np.ndarray:
    post.doubt_the_model()
    if post.batches.is_empty(post.batches.bind(args, kwargs)):
        return np.empty(empty)
    return read(post, number, args, kwargs)


def _ask(method: str, given: tuple, post: Fitted, _: int, args: tuple, kwargs: dict) -> np.ndarray:
    return np.asarray(getattr(post.predictive(args, kwargs), method)(*given), np.float64)


def _draws(
    site: str, n: int, seed: int, post: Fitted, number: int, args: tuple, kwargs: dict
) -> np.ndarray:
    """Every partition sees the same latent draws, and has its own noise."""
    own = int(np.random.default_rng([seed, number]).integers(2**31))
    call = post.batches.for_prediction(post.batches.bind(args, kwargs))
    return simulate(call, post.solution.sample(n, seed), own, [site])[site]
