"""Predictions for Dask data, as Dask arrays that are computed a partition at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from ..reading.partitions import Partitions
from .prediction import BySite, Prediction
from .replay import simulate

if TYPE_CHECKING:
    from .posterior import Posterior


def predict(posterior: Posterior, parts: Partitions) -> Prediction:
    """It covers the sites that have one entry a row."""
    batches = posterior._batches
    args, kwargs = parts.arguments(parts.head(1000))
    posterior.predict(*args, **kwargs)  # so that a mismatch is reported now
    call = batches.for_prediction(batches.bind(args, kwargs))
    shapes = {
        name: site.shape[1:]
        for name, site in call.sites.items()
        if site.kind != "factor"
        and site.shape
        and name not in (*posterior.solution.latent, *batches.fixed_sites)
    }

    def gather(site: str, read: Callable[..., np.ndarray], *leading: int) -> Any:
        blocks = parts.map(
            partial(_block, posterior, partial(read, site=site), (*leading, 0, *shapes[site]))
        )
        pairs = zip(blocks, parts.lengths, strict=True)
        arrays = [da.from_delayed(b, (*leading, n, *shapes[site]), np.float64) for b, n in pairs]
        return da.concatenate(arrays, len(leading))

    return Prediction(
        BySite(shapes, lambda site: gather(site, partial(_moment, "mean"))),
        BySite(shapes, lambda site: gather(site, partial(_moment, "std"))),
        lambda site, levels: gather(site, partial(_quantiles, levels), len(levels)),
        lambda n, seed: {site: gather(site, partial(_draws, n, seed), n) for site in shapes},
    )


def _block(
    posterior: Posterior,
    read: Callable[..., np.ndarray],
    empty: tuple,
    number: int,
    args: tuple,
    kwargs: dict,
) -> np.ndarray:
    if posterior._batches.is_empty(posterior._batches.bind(args, kwargs)):
        return np.empty(empty)
    return read(posterior, number, args, kwargs)


def _moment(which: str, posterior: Posterior, _: int, args: tuple, kwargs: dict, site: str) -> Any:
    return getattr(posterior.predict(*args, **kwargs), which)[site]


def _quantiles(
    levels: np.ndarray, posterior: Posterior, _: int, args: tuple, kwargs: dict, site: str
) -> Any:
    return posterior.predict(*args, **kwargs)._quantiles(site, levels)


def _draws(
    n: int, seed: int, posterior: Posterior, number: int, args: tuple, kwargs: dict, site: str
) -> Any:
    """Every partition sees the same latent draws, and has its own noise."""
    own = int(np.random.default_rng([seed, number]).integers(2**31))
    call = posterior._batches.for_prediction(posterior._batches.bind(args, kwargs))
    return simulate(call, posterior.solution.sample(n, seed), own, [site])[site]
