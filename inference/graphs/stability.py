"""How often each edge of a learned graph is found again in half of the rows."""

from __future__ import annotations

from numbers import Integral

import numpy as np
from scipy import sparse

from ppl_models import log_degree

from .fit import LearnedGraph
from .learn import solve
from .screening import lag_one_correlation, looks_like_noise
from .summary import summarize


def edge_stability(
    fit: LearnedGraph, splits: int, block: int | None, seed: int
) -> sparse.csr_array:
    """For each pair, the share of half-samples whose graph has that edge."""
    values = fit.rows_in_memory("with_stability")
    persistence = lag_one_correlation(values - fit.origin.data.means)
    count, size = values.shape
    if block is None:
        block = int(min(np.ceil(4 * persistence / (1 - persistence) + 0.5), max(count // 16, 1)))
    for name, number in [("splits", splits), ("block", block)]:
        if not isinstance(number, Integral) or number < 1:
            raise ValueError(f"{name} is {number!r}. Give a positive integer.")
    if count < max(4 * block, 8):
        raise ValueError(
            f"{count} rows are too few to split in blocks of {block}: that takes four blocks and "
            "eight rows. Shorten the blocks."
        )
    rng, found = np.random.default_rng(seed), sparse.csr_array((size, size))
    for _ in range(splits):
        blocks = (np.arange(count) + rng.integers(block)) // block
        first = rng.permutation(blocks[-1] + 1)[blocks] % 2 == 0
        for half in values[first], values[~first]:
            data = summarize(half, fit.nodes).centred()
            if not looks_like_noise(data, persistence):
                settings = _settings(fit, len(half) / count)
                found += solve(fit.origin.model, data, fit.nodes, settings, half[:0]).laplacian < 0
    return found / (2 * splits)


def _settings(fit: LearnedGraph, share: float) -> dict[str, object]:
    """The fit's settings for a share of its rows, with which squared distances shrink."""
    settings = dict(fit.origin.settings)
    if fit.alpha is not None and fit.beta is not None:
        alpha = fit.alpha * (share if fit.origin.model is log_degree else 1)
        settings.update(alpha=alpha, beta=fit.beta * share, degree=None)
    return settings
