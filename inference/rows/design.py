"""From a site's residuals and scales, as forms, to whitened rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from math import log, pi, prod
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..linalg.base import to_dense
from ..linalg.dense import DENSE_LIMIT, compress, triangularize
from ..model.families import Residuals
from ..tracing import forms
from ..tracing.forms import Block, Form, PerEntry
from ..tracing.interpreter import Interpreter

_LANE_LIMIT = 2000


class RowBlock(NamedTuple):
    """Residuals `matrix @ monomials[keys]`, white once divided by their group's scale."""

    matrix: Any  # dense or CSR
    keys: np.ndarray
    group: np.ndarray  # one for each row, or one for all

    def shortened(self, density: float = 0.0) -> RowBlock:
        """The same sums of squares from fewer rows, for the groups that are tall and this full."""
        labels, place = np.unique(
            np.broadcast_to(self.group, self.matrix.shape[0]), return_inverse=True
        )
        counts, kept, parts = np.bincount(place), np.ones(len(place), bool), []
        order, matrix = np.argsort(place, kind="stable"), sparse.csr_array(self.matrix)
        for number, end in zip(
            np.flatnonzero(counts > 3), np.cumsum(counts)[counts > 3], strict=True
        ):
            chosen = order[end - counts[number] : end]
            rows = matrix[chosen]
            used = np.unique(rows.indices)
            if (
                len(used) < len(chosen)
                and len(used) <= DENSE_LIMIT
                and rows.nnz > density * len(chosen) * len(used)
            ):
                factor = sparse.csr_array(triangularize(rows[:, used]))
                shape = (len(used), matrix.shape[1])
                factor = sparse.csr_array((factor.data, used[factor.indices], factor.indptr), shape)
                parts.append((factor, np.full(len(used), labels[number])))
                kept[chosen] = False
        matrices, groups = zip((matrix[kept], labels[place[kept]]), *parts, strict=True)
        return RowBlock(sparse.vstack(matrices, "csr"), self.keys, np.concatenate(groups))

    def over(self, keys: np.ndarray) -> RowBlock:
        """The same rows with a column for each of these keys, which include its own."""
        if len(keys) == len(self.keys):
            return self
        columns, shape = np.searchsorted(keys, self.keys), (self.matrix.shape[0], len(keys))
        if sparse.issparse(self.matrix) or (prod(shape) > 1e4 and len(keys) > 4 * len(columns)):
            own = sparse.csr_array(self.matrix)
            matrix = sparse.csr_array((own.data, columns[own.indices], own.indptr), shape)
        else:
            matrix = np.zeros(shape)
            matrix[:, columns] = self.matrix
        return RowBlock(matrix, keys, self.group)


def stacked(pieces: Sequence[RowBlock]) -> RowBlock:
    """One sparse piece."""
    keys = np.unique(np.concatenate([piece.keys for piece in pieces]))
    matrix = sparse.vstack([sparse.csr_array(piece.over(keys).matrix) for piece in pieces], "csr")
    groups = [np.broadcast_to(piece.group, piece.matrix.shape[0]) for piece in pieces]
    return RowBlock(matrix, keys, np.concatenate(groups))


class Design:
    """A form as a matrix with a column for each key, made a few rows at a time."""

    def __init__(self, form: Form, keys: np.ndarray | None = None) -> None:
        self.form = form
        if keys is None:
            keys = np.concatenate([term.keys.ravel() for term in form.terms])
            keys = forms.renumber(keys)[0]
        self.keys = keys

    @property
    def density(self) -> float:
        stored = (
            self.form.size if isinstance(t, PerEntry) else t.matrix.size * t.keys.shape[1]
            for t in self.form.terms
        )
        return sum(stored) / max(self.form.size * len(self.keys), 1)

    @cached_property
    def sparse(self) -> sparse.csr_array:
        rows, keys, values = forms.entries(self.form)
        shape = (self.form.size, len(self.keys))
        return sparse.csr_array((values, (rows, self.keys.searchsorted(keys))), shape)

    @cached_property
    def _terms(self) -> list[tuple[Any, Any]]:
        """Each term as values and their columns. A leading dense block has a slice of columns."""
        terms: list[tuple[Any, Any]] = []
        for term in self.form.terms:
            if isinstance(term, Block):
                matrix, keys = forms.one_lane(term)
                columns = self.keys.searchsorted(keys[:, 0])
                if type(matrix) is np.ndarray and len(columns) and (np.diff(columns) == 1).all():
                    terms.insert(0, (matrix, slice(columns[0], columns[-1] + 1)))
                else:
                    terms.append((matrix, sparse.eye_array(len(self.keys), format="csr")[columns]))
            else:
                values, keys = (
                    a.item() if a.size == 1 else forms.spread(a, self.form.shape)
                    for a in term[::-1]
                )
                terms.append((values, self.keys.searchsorted(keys)))
        return terms

    def dense(self, rows: slice | np.ndarray, weights: Any = 1.0) -> np.ndarray:
        """These rows, each times its weight. A slice must have explicit ends."""
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        out, terms = np.empty((count, len(self.keys))), self._terms
        column = weights[:, None] if np.ndim(weights) else weights
        if isinstance(lead := terms[0][1], slice):
            np.multiply(terms[0][0][rows], column, out=out[:, lead])
            out[:, : lead.start] = out[:, lead.stop :] = 0.0
            terms = terms[1:]
        else:
            out[:] = 0.0
        for values, where in terms:
            values = values if isinstance(values, float) else values[rows]
            if isinstance(where, slice):
                out[:, where] += values * column
            elif isinstance(where, np.integer):
                out[:, where] += values * weights
            elif isinstance(where, np.ndarray):
                out[np.arange(count), where[rows]] += values * weights
            else:
                out += to_dense(values @ where) * column
        return out

    def gram(self, weight: float) -> np.ndarray:
        """DᵀD times weight², straight from the user's matrix. It needs `has_lead`."""
        lead = next(t for t in self.form.terms if (t.keys == self.keys[0]).any())
        matrix, size = lead[0], self.form.size
        rest = Design(
            Form(self.form.shape, tuple(t for t in self.form.terms if t is not lead)),
            self.keys[matrix.shape[1] :],
        )
        across = corner = np.zeros(())
        for start in range(0, size, 4096):
            others = rest.dense(part := slice(start, min(start + 4096, size)))
            across, corner = across + others.T @ matrix[part], corner + others.T @ others
        return weight**2 * np.block([[matrix.T @ matrix, across.T], [across, corner]])

    @property
    def has_lead(self) -> bool:
        """Whether the first columns are one contiguous matrix and nothing else."""
        matrix, where = self._terms[0]
        if not (isinstance(where, slice) and where.start == 0 and matrix.flags.forc):
            return False
        early = sum((term.keys <= self.keys[where.stop - 1]).any() for term in self.form.terms)
        return early == 1 and len(self.form.terms) > 1

    def rows(self, rows: slice | np.ndarray) -> Any:
        """These rows, dense or sparse as suits them."""
        return self.dense(rows) if self.density > 0.25 else self.sparse[rows]


class Whitened(NamedTuple):
    """A site's log density: log_norm − Σ count[g] log scale[g] − ½‖rows / scale‖²."""

    piece: RowBlock
    log_norm: float
    groups: np.ndarray
    counts: np.ndarray


def inputs(
    reader: Interpreter, shapes: Mapping[str, tuple[int, ...]], block: Sequence[str]
) -> dict[str, Any]:
    """The forms of the block's coordinates. Every other site is None until the caller sets it."""
    found: dict[str, Any] = dict.fromkeys(shapes)
    start = 0
    for name in block:
        found[name] = reader.monomials.coordinates(start, shapes[name])
        start += found[name].size
    return found


def row_power(rows: Residuals, has_event: bool) -> np.ndarray:
    """The weight of each row's log density."""
    power = forms.compact(np.asarray(rows.power, dtype=np.float64))
    return power[..., None] if has_event and power.ndim else power


def whiten(
    name: str,
    residual: Form,
    scale: np.ndarray,
    share: float,
    power: np.ndarray,
    group: np.ndarray,
    keys: np.ndarray | None = None,
) -> Whitened:
    """The rows of one site. `scale`, `power` and `group` broadcast to the residual's shape."""
    shape, size = residual.shape, residual.size
    if (
        scale.size == power.size == group.size == 1
        and 0 < (sd := scale.item()) < np.inf
        and power > 0
    ):
        count, group = power.item() * share * size, group.reshape(())
        piece = _piece(residual, np.asarray(power.item() ** 0.5 / sd), group, keys)
        return Whitened(
            piece, -count * (log(sd) + _LOG_ROOT_2PI), group.reshape(1), np.array([count])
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
    return Whitened(
        _piece(Form(shape, residual.terms), weights, group, keys), log_norm, groups, counts
    )


_LOG_ROOT_2PI = log(2 * pi) / 2


def _piece(form: Form, weights: np.ndarray, group: np.ndarray, keys: np.ndarray | None) -> RowBlock:
    if len(form.shape) == 2 and (piece := _by_lanes(form, weights, group)):
        return piece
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

    if size * width > 1e4 and design.density < 0.25:
        matrix = design.sparse if kept is None else design.sparse[kept]
        return RowBlock(
            forms.scale_rows(matrix, forms.spread(weights, (size,))), design.keys, group
        )
    if min(size, width) > DENSE_LIMIT:
        raise ValueError(
            f"a dense design of {size:,} rows and {width:,} columns is past the limit of "
            f"{DENSE_LIMIT:,} for the smaller of the two. Use fewer columns or a sparse matrix."
        )
    if size > 2 * width and not group.ndim and design.density >= 0.25:
        gram = (
            partial(design.gram, float(weights)) if not weights.ndim and design.has_lead else None
        )
        return RowBlock(compress(chunk, size, width, gram=gram), design.keys, group)
    piece = RowBlock(chunk(slice(0, size)), design.keys, group)
    return piece.shortened(0.25) if size > 2 * width and size * width > 1e4 else piece


def _by_lanes(form: Form, weights: np.ndarray, group: np.ndarray) -> RowBlock | None:
    """Compress `X @ W − Y` once for all outputs, if they share the design and the row weights."""
    rows, lanes = form.shape
    weights, group = (forms.compact(np.broadcast_to(a, form.shape)) for a in (weights, group))
    by_row, by_lane = (
        (weights[:, :1], 1.0) if (weights == weights[:, :1]).all() else (np.ones((1, 1)), weights)
    )
    shared, targets, keys = [], [], []
    for term in form.terms:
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
