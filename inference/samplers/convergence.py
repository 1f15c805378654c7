"""ArviZ's convergence statistics, for many parameters at once.

Arrays have shape (parameter, chain, draw). ArviZ loops over parameters in Python, which takes
too long at thousands of them; the tests hold these functions to its values.
"""

from __future__ import annotations

import numpy as np
from scipy import fft, special

MIN_ESS = 400
MAX_R_HAT = 1.01


def ess(x: np.ndarray) -> np.ndarray:
    """The effective size of the mean over split chains, by Geyer's initial monotone sequence."""
    if x.shape[-1] < 4:
        return np.full(len(x), np.nan)
    x = _split(x)
    chains, n = x.shape[1:]
    means = x.mean(-1)
    length = fft.next_fast_len(2 * n, real=True)
    spectrum = fft.rfft(x - means[..., None], length)
    autocov = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), length)[:, :n] / n
    total = autocov[:, :1] + means.var(1, ddof=1, keepdims=True)
    constant = total[:, 0] == 0
    rho = 1 - (autocov[:, :1] * n / (n - 1) - autocov) / np.where(total == 0, 1, total)
    rho[:, 0] = 1

    count = max((n - 1) // 2, 1)
    pairs = rho[:, 0 : 2 * count : 2] + rho[:, 1 : 2 * count : 2]
    kept = np.logical_and.accumulate(pairs > 0, axis=1)
    kept[:, -1] = False
    rows, stop = np.arange(len(x)), kept.sum(1)
    last = rho[rows, 2 * stop]
    last = np.where((last > 0) | (pairs[rows, stop] >= 0), last, 0)
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * kept).sum(1) - 1 + last
    return chains * n / np.where(constant, 1, np.maximum(time, 1 / np.log10(chains * n)))


def r_hat(x: np.ndarray) -> np.ndarray:
    """The potential scale reduction over split chains; NaN for a constant."""
    if x.shape[-1] < 4:
        return np.full(len(x), np.nan)
    x = _split(x)
    n = x.shape[-1]
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.sqrt(x.mean(-1).var(1, ddof=1) / x.var(-1, ddof=1).mean(1) + (n - 1) / n)


def diagnose(x: np.ndarray) -> dict[str, np.ndarray]:
    """The diagnostic columns of ArviZ's summary."""
    flat = x.reshape(len(x), -1)
    low, high = np.quantile(flat, [0.11, 0.89], axis=1)[..., None, None]  # as in ArviZ's summary
    half = x.shape[-1] // 2
    even = np.concatenate([x[..., :half], x[..., -half:]], axis=-1)
    scores = _normal_scores(even)
    folded = _normal_scores(np.abs(even - np.median(even, axis=(1, 2), keepdims=True)))
    squares = (x - x.mean((1, 2), keepdims=True)) ** 2
    variance = squares.mean((1, 2))
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "ess_bulk": ess(scores),
            "ess_tail": np.minimum(ess(x <= low), ess(x <= high)),
            "r_hat": np.maximum(r_hat(scores), r_hat(folded)),
            "mcse_mean": np.sqrt(variance * flat.shape[1] / (flat.shape[1] - 1) / ess(x)),
            "mcse_sd": np.sqrt(squares.var((1, 2)) / ess(squares) / variance / 4),
        }


def by_parameter(draws: np.ndarray) -> np.ndarray:
    """Turn (chain, draw, ...) into (parameter, chain, draw)."""
    flat = draws.reshape(*draws.shape[:2], -1)
    return np.ascontiguousarray(np.moveaxis(flat, -1, 0), dtype=np.float64)


def _split(x: np.ndarray) -> np.ndarray:
    half = x.shape[-1] // 2
    if x.shape[-1] % 2:
        x = np.delete(x, half, axis=-1)
    return x.reshape(len(x), -1, half)


def _normal_scores(x: np.ndarray) -> np.ndarray:
    """Normal quantiles of the pooled ranks, where ties share their mean rank."""
    flat = x.reshape(len(x), -1)
    n = flat.shape[1]
    table = special.ndtri((np.arange(2 * n - 1) / 2 + 5 / 8) / (n + 1 / 4))  # by twice the rank
    order = np.argsort(flat, axis=1)
    ordered = np.take_along_axis(flat, order, axis=1).ravel()
    new = np.append(True, ordered[1:] != ordered[:-1])
    new[::n] = True
    starts = np.flatnonzero(new)
    ties = np.diff(starts, append=flat.size)
    scores = np.empty_like(flat)
    values = np.repeat(table[2 * (starts % n) + ties - 1], ties)
    np.put_along_axis(scores, order, values.reshape(flat.shape), axis=1)
    return scores.reshape(x.shape)
