"""Pareto-smoothed importance sampling for many observations at once, on plain arrays.

Vehtari, Simpson, Gelman, Yao and Gabry (2024), with Zhang and Stephens's (2009) fit of the tail.
This is the inner loop of LOO from draws, and the tests hold it to ArviZ's values. ArviZ's `loo`
loops over observations in Python, and on the same arrays it takes several times the CPU time
without computing a PIT. The figures are in `docs/benchmarks.md`.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import special

MAX_K = 0.7  # above which importance ratios converge too slowly to be of use
FEWEST_DRAWS = 25  # which leave five for the fit of the tail
ROWS = 128  # observations at a time, which keeps the arrays in cache


def leave_one_out(log_likelihood: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Rows of elpd, lpd, PIT and k̂, from (draw, observation) arrays of log p(y) and P(Y < y)."""

    def block(start: int) -> np.ndarray:
        terms = log_likelihood[:, start : start + ROWS].T.copy()
        with np.errstate(all="ignore"):
            low, high = terms.min(1), terms.max(1)
            ratios = np.exp(low[:, None] - terms)
            tail, smoothed, k = _smooth(ratios)
            # Outside the tail, a weight times its likelihood is the same for every draw.
            inside = np.log(smoothed) + np.take_along_axis(terms, tail, 1) - low[:, None]
            outside = np.log(terms.shape[1] - tail.shape[1])
            np.put_along_axis(ratios, tail, smoothed, 1)
            total = ratios.sum(1)
            elpd = low + np.logaddexp(outside, special.logsumexp(inside, 1)) - np.log(total)
            lpd = high + np.log(np.exp(terms - high[:, None]).mean(1))
            pit = np.einsum("ij,ji->i", ratios, below[:, start : start + ROWS]) / total
        return np.stack([elpd, lpd, np.clip(pit, 0, 1), k])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.hstack(list(pool.map(block, range(0, log_likelihood.shape[1], ROWS))))


def pareto_k(log_ratios: np.ndarray) -> float:
    """The tail index of one set of importance ratios; above `MAX_K` they are not to be trusted."""
    with np.errstate(all="ignore"):
        return float(_smooth(np.exp(log_ratios - log_ratios.max()).reshape(1, -1))[2][0])


def _smooth(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of each row's largest ratios (at most 1), their smoothed values, and k̂."""
    draws = ratios.shape[1]
    if draws < FEWEST_DRAWS:
        raise ValueError(
            f"LOO needs at least {FEWEST_DRAWS} draws and has {draws}; ask for more draws"
        )
    n = int(min(3 * np.sqrt(draws), draws / 5))
    tail = np.argpartition(ratios, -n - 1, axis=1)[:, -n - 1 :]
    tail = np.take_along_axis(tail, np.take_along_axis(ratios, tail, 1).argsort(1), 1)
    values = np.take_along_axis(ratios, tail, 1)
    cutoff, values, tail = values[:, :1], values[:, 1:], tail[:, 1:]
    excess = values - cutoff

    grid = 30 + int(np.sqrt(n))
    steps = 1 - np.sqrt(grid / (np.arange(grid) + 0.5))
    thetas = 1 / excess[:, -1:] + steps / (3 * excess[:, [int(n / 4 - 0.5)]])
    shapes = np.stack([np.log1p(-theta[:, None] * excess).mean(1) for theta in thetas.T], 1)
    weights = special.softmax(n * (np.log(-thetas / shapes) - shapes - 1), axis=1)
    theta = (weights * thetas).sum(1, keepdims=True)
    shape = np.log1p(-theta * excess).mean(1, keepdims=True)
    k = (n * shape + 5) / (n + 10)  # a weak prior at one half
    levels = (np.arange(n) + 0.5) / n
    smoothed = np.minimum(cutoff - shape / theta * np.expm1(-k * np.log1p(-levels)) / k, 1)
    # A tail of ties has no fit: it is harmless if flat, and hopeless if one draw carries it.
    unfit = np.where(cutoff > 0.1, 0, np.inf)
    fitted = np.isfinite(k)
    return tail, np.where(fitted, smoothed, values), np.where(fitted, k, unfit)[:, 0]
