"""From the residuals and scales of sites, as forms, to whitened rows."""

from collections.abc import Iterable
from functools import partial
from math import log, pi
from typing import NamedTuple

import numpy as np

from ppl_models.matrices import to_dense

from ..linalg.dense import DENSE_LIMIT, compress
from ..model.families import Residuals
from ..tracing import forms
from ..tracing.forms import Block, Form, PerEntry
from .design import FULL, Design
from .rows import SMALL_MATRIX, RowBlock, Rows

_LOG_ROOT_2PI = log(2 * pi) / 2
_LANE_LIMIT = 2000  # columns and outputs together, whose shared factor then takes 32 MB
_FEW_ROWS = 16  # which are given every column at once, sooner than their own could be found


class SiteForms(NamedTuple):
    """A site whose residual is a form, and whose scale is numbers times its group's scale."""

    name: str
    residuals: Residuals  # its `extra` is numbers, or a form of the coefficients
    group: np.ndarray  # it broadcasts to the residual's shape
    has_event: bool  # whether the last axis lies within one event

    @property
    def batch(self) -> tuple[int, ...]:
        shape = self.residuals.residual.shape
        return shape[: len(shape) - self.has_event]


def whitened(sites: Iterable[SiteForms], size: int, groups: int, *, constant: bool) -> Rows:
    """The rows of some sites over `size` coordinates.

    Args:
        groups: the number of noise groups if the rows are `constant`, and else of coefficients.
    """
    every_key = np.arange(size + 1) if constant else None
    blocks, log_norm, height = [], 0.0, 0
    counts, linear = np.zeros(groups), np.zeros(0 if constant else groups)
    for site in sites:
        residual, scale, share, extra, power = site.residuals
        power = forms.compact(np.asarray(power, dtype=np.float64))
        by_row = power[..., None] if site.has_event and power.ndim else power
        keys = every_key if residual.size <= _FEW_ROWS else None
        own = _whiten(site.name, residual, scale, float(share), by_row, site.group, keys)
        blocks.append(own.block if every_key is None else own.block.over(every_key))
        counts[own.groups] += own.counts
        log_norm, height = log_norm + own.log_norm, height + own.block.matrix.shape[0]
        if type(extra) is Form:
            at, keys, values = forms.entries(forms.broadcast(extra, site.batch))
            weights = forms.spread(power, site.batch)[at]
            np.add.at(linear, keys // (size + 1), np.where(weights > 0, values * weights, 0.0))
        elif extra.ndim or extra:
            log_norm += forms.spread(np.where(power > 0, power * extra, 0.0), site.batch).sum()
    return Rows(tuple(blocks), float(log_norm), counts, height, linear)


class _Whitened(NamedTuple):
    """One site's part of `Rows`, with the counts of just the groups that it has."""

    block: RowBlock
    log_norm: float
    groups: np.ndarray
    counts: np.ndarray


def _whiten(
    name: str,
    residual: Form,
    scale: np.ndarray,
    share: float,
    power: np.ndarray,
    group: np.ndarray,
    keys: np.ndarray | None = None,
) -> _Whitened:
    """The rows of one site. `scale`, `power` and `group` broadcast to the residual's shape."""
    shape, size = residual.shape, residual.size
    if (
        scale.size == power.size == group.size == 1
        and 0 < (sd := scale.item()) < np.inf
        and power > 0
    ):
        count, group = power.item() * share * size, group.reshape(())
        block = _block(residual, np.asarray(power.item() ** 0.5 / sd), group, keys)
        return _Whitened(
            block, -count * (log(sd) + _LOG_ROOT_2PI), group.reshape(1), np.array([count])
        )

    scale, power, group = np.broadcast_arrays(forms.compact(scale), power, forms.compact(group))
    if not (power >= 0).all():
        raise ValueError(f"site {name!r} has a negative or NaN weight; scale it by a positive one.")
    used = power > 0
    if (bad := used & ~((scale > 0) & ((scale < np.inf) | (share == 0)))).any() and size:
        at = np.argwhere(bad)[0].tolist() if bad.size > 1 else None
        raise ValueError(
            f"the scale of site {name!r} is {scale[bad][0]}{f' at index {at}' if at else ''}. It "
            "must be positive and finite, and a covariance or precision must be positive definite."
        )
    scale = np.where(used, scale, 1.0)
    each = power * share * (size / max(power.size, 1))
    log_norm = -float((each * (np.log(scale) + _LOG_ROOT_2PI)).sum()) if share and size else 0.0
    groups, place = forms.renumber(group.ravel())
    counts = np.bincount(place, each.ravel(), len(groups))
    weights, group = np.sqrt(power) / scale, groups.reshape(()) if len(groups) == 1 else group
    return _Whitened(
        _block(Form(shape, residual.terms), weights, group, keys), log_norm, groups, counts
    )


def _block(form: Form, weights: np.ndarray, group: np.ndarray, keys: np.ndarray | None) -> RowBlock:
    if len(form.shape) == 2 and (block := _by_lanes(form, weights, group)):
        return block
    design, size = Design(form, keys), form.size
    width = len(design.keys)
    group = forms.spread(group, form.shape) if group.ndim else group
    kept = None
    if weights.ndim or not weights:
        weights = forms.spread(weights, form.shape)
        if not weights.all():  # a masked row is never read: it may hold NaN
            kept = np.flatnonzero(weights)
            size, weights, group = len(kept), weights[kept], group[kept] if group.ndim else group

    def chunk(part: slice) -> np.ndarray:
        return design.dense(
            part if kept is None else kept[part], weights[part] if weights.ndim else weights
        )

    if size * width > SMALL_MATRIX and not design.is_full:
        matrix = design.sparse if kept is None else design.sparse[kept]
        return RowBlock(
            forms.scale_rows(matrix, forms.spread(weights, (size,))), design.keys, group
        )
    if min(size, width) > DENSE_LIMIT:
        raise ValueError(
            f"a dense design of {size:,} rows and {width:,} columns is past the limit of "
            f"{DENSE_LIMIT:,} for the smaller of the two. Use fewer columns or a sparse matrix."
        )
    if size > 2 * width and not group.ndim and design.is_full:
        gram = (
            partial(design.gram, float(weights)) if not weights.ndim and design.has_lead else None
        )
        return RowBlock(compress(chunk, size, width, gram=gram), design.keys, group)
    block = RowBlock(chunk(slice(0, size)), design.keys, group)
    return block.compressed(FULL) if size > 2 * width and size * width > SMALL_MATRIX else block


def _by_lanes(form: Form, weights: np.ndarray, group: np.ndarray) -> RowBlock | None:
    """Compress `X @ W − Y` once for all outputs, if they share the design and the row weights."""
    rows, lanes = form.shape
    weights, group = (forms.compact(np.broadcast_to(a, form.shape)) for a in (weights, group))
    by_row, by_lane = (
        (weights[:, :1], 1.0) if (weights == weights[:, :1]).all() else (np.ones((1, 1)), weights)
    )
    shared, targets, keys = [], [], []
    # In the order of the keys, so that the factor is a triangle over the coordinates too.
    for term in sorted(form.terms, key=lambda term: term.keys.ravel()[:1].tolist()):
        if isinstance(term, Block):
            if term.keys.shape[1] != lanes:
                return None
            shared.append(term.matrix)
            keys.append(term.keys)
            continue
        own, values = (forms.compact(np.broadcast_to(a, form.shape)) for a in term)
        if len(own) == 1 and values.shape[1] == 1:
            shared.append(np.broadcast_to(values, (rows, 1)))
            keys.append(np.broadcast_to(own, (1, lanes)))
        elif len(own) == 1:
            targets.append((np.broadcast_to(own, (1, lanes)), np.broadcast_to(values, form.shape)))
        else:
            return None
    width = sum(map(len, keys))
    if not (
        len(targets) == 1
        and np.size(by_lane) <= lanes
        and len(group) == 1
        and rows > width + 1
        and lanes > 1
        and width + lanes <= _LANE_LIMIT
    ):
        return None
    row_weights = forms.spread(by_row, (rows, 1))
    kept = np.flatnonzero(row_weights)

    def chunk(part: slice) -> np.ndarray:
        columns = [to_dense(matrix[kept[part]]) for matrix in (*shared, targets[0][1])]
        return np.hstack(columns) * row_weights[kept[part], None]

    factor = compress(chunk, len(kept), width + lanes, lanes)
    terms = [PerEntry(targets[0][0], factor[:, width:])] + (
        [Block(factor[:, :width], np.vstack(keys))] if keys else []
    )
    shape = (width + 1, lanes)
    design = Design(forms.scaled(Form(shape, tuple(terms)), np.asarray(by_lane), shape))
    return RowBlock(design.sparse, design.keys, forms.spread(group, shape))
