"""Effective size and R-hat for the inner loops: the verdict, and the warning after NUTS.

Arrays have shape (parameter, chain, draw). The summary and the report take these statistics from
ArviZ, and the tests hold the functions here to its values. They exist because importing ArviZ
would slow a first small `nuts` or `cross_check`, and its `ess` and `rhat` take several times as
long. The figures are in `docs/benchmarks.md`.
"""

import numpy as np
from scipy import fft

# Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021) recommend these two limits.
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


def by_parameter(draws: np.ndarray) -> np.ndarray:
    """Turn (chain, draw, ...) into (parameter, chain, draw)."""
    flat = draws.reshape(*draws.shape[:2], -1)
    return np.ascontiguousarray(np.moveaxis(flat, -1, 0), dtype=np.float64)


def _split(x: np.ndarray) -> np.ndarray:
    half = x.shape[-1] // 2
    if x.shape[-1] % 2:
        x = np.delete(x, half, axis=-1)
    return x.reshape(len(x), -1, half)
