"""The rows of a model that has a closed form, and stacks of them that merge in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..linalg.dense import triangularize
from ..model.call import Call
from ..model.families import Residuals
from ..model.structure import Analysis, noise_groups
from ..tracing import forms
from ..tracing.affinity import dependence
from ..tracing.interpreter import Interpreter
from .design import RowBlock, inputs, row_power, stacked, whiten

_ONE_GROUP = np.zeros((), int)
_DATA = "\0data"  # a name that no site has
_TABLE_LIMIT = 200_000


class Stack(NamedTuple):
    """The log density log_norm − ½ Σ_g (counts[g] log v_g + ‖rows of group g‖² / v_g).

    Each piece has a column for every coordinate, and a last one for the constant. The v_g are
    the unknown noise variances, or just 1.
    """

    pieces: tuple[RowBlock, ...]
    log_norm: float
    counts: np.ndarray
    rows: int = 0

    @property
    def matrices(self) -> list[Any]:
        return [piece.matrix for piece in self.pieces]

    def merged(self, other: Stack) -> Stack:
        """Both densities multiplied. The rows are compressed when they have piled up."""
        pieces, rows = self.pieces + other.pieces, self.rows + other.rows
        width = len(pieces[0].keys) if pieces else 0
        if rows > 2 * width + 64 or len(pieces) % 256 == 255:
            pieces = (_compacted(pieces, rows, len(self.counts)),)
            rows = pieces[0].matrix.shape[0]
        return Stack(pieces, self.log_norm + other.log_norm, self.counts + other.counts, rows)

    def discounted(self, factor: float) -> Stack:
        """The density to the power `factor`."""
        pieces = tuple(RowBlock(m * factor**0.5, keys, group) for m, keys, group in self.pieces)
        return Stack(pieces, self.log_norm * factor, self.counts * factor, self.rows)

    def squares(self, point: np.ndarray) -> np.ndarray:
        """Each group's sum of squared residuals at the coordinates and a final 1."""
        total = np.zeros(len(self.counts))
        for matrix, _, group in self.pieces:
            squares = (
                matrix @ point if sparse.issparse(matrix) else np.einsum("ij,j", matrix, point)
            ) ** 2
            total += np.bincount(np.broadcast_to(group, squares.shape), squares, len(total))
        return total

    def column_norms(self, size: int) -> np.ndarray:
        """The length of each coordinate's column."""
        squares = (
            (m * m).sum(0) if sparse.issparse(m) else np.einsum("ij,ij->j", m, m)
            for m in self.matrices
        )
        return np.sqrt(sum(squares, np.zeros(size + 1)))[:-1]

    def is_finite(self) -> bool:
        stored = (m if type(m) is np.ndarray else m.data for m, _, _ in self.pieces)
        return isfinite(sum(values.sum() for values in stored) + self.log_norm)


def finite(stack: Stack, call: Call) -> Stack:
    """The stack, or an error that says where a NaN or an infinity came from."""
    if not stack.is_finite():
        call.explain_nonfinite()
    return stack


def _compacted(pieces: Sequence[RowBlock], rows: int, groups: int) -> RowBlock:
    keys = pieces[0].keys
    if groups == 1 and all(type(piece.matrix) is np.ndarray for piece in pieces):
        matrix = np.concatenate([piece.matrix for piece in pieces])
        return RowBlock(triangularize(matrix) if rows > len(keys) else matrix, keys, _ONE_GROUP)
    whole = stacked(pieces)
    # A dense factor pays only once the sparse rows have outgrown it.
    return whole.shortened() if whole.matrix.nnz * groups > 4 * len(keys) ** 2 else whole


class LinearSites:
    """The rows of some sites of a reading, at unit noise. Calling it takes the traced data.

    Rows are grouped by their unknown noise variance. With known noise, they are grouped by the
    last axis of the sites if there are several `outputs`.
    """

    def __init__(self, analysis: Analysis, names: Sequence[str], outputs: int = 1) -> None:
        self._analysis = analysis
        self._rows = {name: analysis.rows[name] for name in names if name in analysis.rows}
        self._has_event = [analysis.has_event[name] for name in self._rows]
        constants = [analysis.others[name][0] for name in names if name in analysis.others]
        self._program = analysis.program.only(
            [v for r in self._rows.values() for v in r] + constants
        )
        self.size = sum(prod(analysis.shapes[name]) for name in analysis.block)
        self._keys = np.arange(self.size + 1)
        self._reader = Interpreter(self.size)
        given = inputs(self._reader, analysis.shapes, analysis.block)
        self.groups = outputs
        if analysis.noise:
            given[analysis.noise.name] = np.ones(analysis.shapes[analysis.noise.name])
            self.groups = given[analysis.noise.name].size
        self._inputs = list(given.values())

    def values(
        self, *data: np.ndarray
    ) -> tuple[Iterator[tuple[str, Residuals, np.ndarray]], float]:
        """Each site's rows with their noise groups, and the log density of the constant sites."""
        out = self._reader.run(self._program, [*self._inputs, *data])
        width, noise = len(Residuals._fields), self._analysis.noise
        groups: Any = [np.arange(self.groups) if self.groups > 1 else _ONE_GROUP] * len(self._rows)
        if noise and self.groups > 1:
            scales = self._program.only(rows.scale for rows in self._rows.values())
            groups = noise_groups(scales, self._analysis.shapes, noise.name, noise.sign, *data)

        def sites() -> Iterator[tuple[str, Residuals, np.ndarray]]:
            for i, name in enumerate(self._rows):
                residual, *rest = out[width * i : width * (i + 1)]
                yield name, Residuals(self._reader.form(residual), *rest), groups[i]

        return sites(), sum(out[width * len(self._rows) :])

    def __call__(self, *data: np.ndarray) -> Stack:
        sites, log_norm = self.values(*data)
        return self.stack(sites, log_norm)

    def tabulated(self, *data: np.ndarray) -> Callable[..., Stack] | None:
        """The same call as one small matrix product, if the rows are proved affine in the data."""
        names = [*self._analysis.shapes, *[_DATA] * len(data)]
        depends = dependence(self._program, names)
        residuals = {rows.residual for rows in self._rows.values()}
        for variable, found in depends.items():
            if frozenset([_DATA]) in found.clashes or (
                _DATA in found.reads and variable not in residuals
            ):
                return None
        sizes, like = [x.size for x in data], self(*data)
        whole = all(x.dtype == np.float64 for x in data) and len(like.pieces) == 1
        if not (
            whole
            and type(like.matrices[0]) is np.ndarray
            and like.rows == 1
            and sum(sizes) * like.matrices[0].size < _TABLE_LIMIT
        ):
            return None

        def rows(flat: np.ndarray) -> np.ndarray:
            parts = np.split(flat, np.cumsum(sizes)[:-1])
            return self(*(p.reshape(x.shape) for p, x in zip(parts, data, strict=True))).matrices[0]

        # A huge power of two for a step makes each difference exact.
        offset, step = rows(np.zeros(sum(sizes))), 2.0**200
        slopes = np.stack([(rows(step * unit) - offset) / step for unit in np.eye(sum(sizes))], -1)
        _, keys, group = like.pieces[0]

        def call(*data: np.ndarray) -> Stack:
            piece = RowBlock(offset + slopes @ np.concatenate(data, axis=None), keys, group)
            return Stack((piece,), like.log_norm, like.counts, like.rows)

        return call

    def stack(self, sites: Any, log_norm: float = 0.0) -> Stack:
        pieces, counts, total = [], np.zeros(self.groups), 0
        for (name, rows, group), has_event in zip(sites, self._has_event, strict=True):
            shape, power = rows.residual.shape, row_power(rows, has_event)
            keys = self._keys if rows.residual.size <= 16 else None
            site = whiten(name, rows.residual, rows.scale, float(rows.share), power, group, keys)
            pieces.append(site.piece.over(self._keys))
            counts[site.groups] += site.counts
            log_norm += site.log_norm
            total += site.piece.matrix.shape[0]
            if rows.extra.ndim or rows.extra:
                extra = np.where(rows.power > 0, rows.power * rows.extra, 0.0)
                log_norm += forms.spread(extra, shape[: len(shape) - has_event]).sum()
        return Stack(tuple(pieces), float(log_norm), counts, total)
