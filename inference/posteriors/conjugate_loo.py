"""Exact leave-one-out from one fit. Rows on which the formula would cancel are fitted again."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from ppl_models.matrices import CHUNK

from ..errors import ImproperPosteriorError
from ..model.call import Call
from ..model.structure import read
from ..rows.constant import ConstantReader
from ..rows.design import Design
from ..rows.rows import Rows
from ..rows.whiten import SiteForms
from ..tracing import forms
from .conjugate import Conjugate
from .solution import LeaveOneOut

_DELICATE = 1e-4  # of 1 − leverage, and of the share of the sum of squares that is left
_SMALL_EVENT = 20  # half an observation's dimension, up to which the gamma ratio cannot overflow


class _Events(NamedTuple):
    """One site's observations, of k rows each. Arrays have one entry, or k, for each of them."""

    design: Design
    positions: np.ndarray
    scale: np.ndarray
    power: np.ndarray
    group: np.ndarray
    log_norm: np.ndarray
    dof: float  # the dimension of one observation


def leave_one_out(solution: Conjugate, call: Call) -> LeaveOneOut:
    reader = ConstantReader(read(call), solution.data_sites, len(solution.data.counts))
    sites = reader.sites()[0]
    if not sites:
        raise ValueError("the model has no observation to leave out; pass its data with obs=")
    solved, events, fitted, left_out, delicate = solution.solved, [], [], [], []
    for whole in sites:
        site = _events(whole, solution.size)
        residual, variance = _moments(solution, site, np.arange(len(site.positions)))
        power, a, b = site.power[:, None], solved.a[site.group], solved.b[site.group]
        slack = 1 - power * variance
        with np.errstate(all="ignore"):
            saved = (power * residual**2 / slack).sum(1) / 2 if solution.noise else 0.0
            without = [residual / slack, variance / slack, a - site.power * site.dof / 2, b - saved]
        events.append(site)
        fitted.append((residual, variance, a, b))
        left_out.append(without)
        delicate.append(
            np.flatnonzero(~((slack > _DELICATE).all(1) & (without[3] > _DELICATE * b)))
        )

    for number, index, refit in _refits(solution, reader, sites, events, delicate):
        try:
            group = events[number].group[index]
            moments = [x[0] for x in _moments(refit, events[number], np.array([index]))]
            found = [*moments, refit.solved.a[group], refit.solved.b[group]]
        except ImproperPosteriorError:  # this observation alone determines something
            found = [0.0, np.inf, np.inf, 1.0]
        for array, value in zip(left_out[number], found, strict=True):
            array[index] = value

    columns = []
    for (name, *_), site, fit, out in zip(sites, events, fitted, left_out, strict=True):
        residual, variance, a, b = out
        with np.errstate(all="ignore"):
            standard = -residual[:, 0] / np.sqrt(
                (1 + variance[:, 0]) * np.where(np.isinf(a), 1, b / a)
            )
        pit = special.stdtr(2 * a, standard) if solution.noise else special.ndtr(standard)
        pit = pit if site.scale.shape[1] == 1 else np.full(len(pit), np.nan)
        leverage = site.power * fit[1].max(1)
        densities = [_log_density(site, *moments) for moments in (out, fit)]
        columns.append((np.full(len(pit), name), site.positions, *densities, pit, leverage))
    names, positions, elpd, lpd, pit, leverage = map(np.concatenate, zip(*columns, strict=True))
    return LeaveOneOut(names, positions, elpd, lpd, pit, leverage=leverage)


def _events(site: SiteForms, size: int) -> _Events:
    _, rows, group, has_event = site
    shape = rows.residual.shape
    batch, k = (shape[:-1], shape[-1]) if has_event else (shape, 1)
    power = forms.spread(np.asarray(rows.power, np.float64), batch)
    positions = np.flatnonzero(power)
    scale, group = (forms.spread(x, shape).reshape(-1, k)[positions] for x in (rows.scale, group))
    log_norm = forms.spread(rows.extra, batch)[positions]
    if rows.share:
        log_norm = log_norm - rows.share * np.log(scale * np.sqrt(2 * np.pi)).sum(1)
    design = Design(rows.residual, np.arange(size + 1))
    return _Events(
        design, positions, scale, power[positions], group[:, 0], log_norm, k * float(rows.share)
    )


def _moments(
    solution: Conjugate, site: _Events, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each observation's whitened residual, and its variance, along that variance's own axes."""
    k, columns = site.scale.shape[1], solution.size + 1
    residual, variance = np.empty((2, len(chosen), k))
    step = 1 if k > 1 else max(CHUNK // columns, 1) if site.design.is_full else CHUNK
    for start in range(0, len(chosen), step):
        part, here = chosen[start : start + step], slice(start, start + step)
        rows = site.design.rows((site.positions[part, None] * k + np.arange(k)).ravel())
        scale = site.scale[part].ravel()
        gap = solution.solved.residuals(rows) / scale
        if k == 1:
            residual[here, 0], variance[here, 0] = (
                gap,
                solution.gaussian.variance(rows[:, :-1]) / scale**2,
            )
        else:
            variance[start], axes = np.linalg.eigh(
                solution.gaussian.cov(rows[:, :-1]) / np.outer(scale, scale)
            )
            residual[start] = gap @ axes
    return residual, variance


def _refits(
    solution: Conjugate,
    reader: ConstantReader,
    sites: list[SiteForms],
    events: list[_Events],
    delicate: list[np.ndarray],
) -> Iterator[tuple[int, int, Conjugate]]:
    """For each delicate observation, the fit without it. All others are compressed just once."""

    def weighted(weights: list[np.ndarray]) -> Rows:
        pairs = zip(sites, weights, strict=True)
        return reader.whitened(
            [s._replace(residuals=s.residuals._replace(power=p)) for s, p in pairs]
        )

    if not sum(map(len, delicate)):
        return
    robust, own = [], []
    for whole, site, chosen in zip(sites, events, delicate, strict=True):
        own.append(np.zeros(whole.batch))
        own[-1].flat[site.positions[chosen]] = site.power[chosen]
        robust.append(whole.residuals.power - own[-1])
    base = weighted(robust)
    for number, chosen in enumerate(delicate):
        for index in chosen:
            rest = [weights.copy() for weights in own]
            rest[number].flat[events[number].positions[index]] = 0.0
            yield number, index, solution.with_data(base.merged(weighted(rest)), solution.call)


def _log_density(
    site: _Events, residual: np.ndarray, variance: np.ndarray, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """Of observations whose residuals have this variance at unit noise, besides their own."""
    total = site.log_norm - np.log1p(variance).sum(1) / 2
    square, half = (residual**2 / (1 + variance)).sum(1) / 2, site.dof / 2
    with np.errstate(all="ignore"):
        student = (
            np.log(special.poch(a, half))
            if half < _SMALL_EVENT
            else special.gammaln(a + half) - special.gammaln(a)
        )
        student = student - half * np.log(b) - (a + half) * np.log1p(square / b)
    return total + np.where(np.isinf(a), -square, np.where(a > 0, student, -np.inf))
