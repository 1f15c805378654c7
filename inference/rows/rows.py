"""The one type for rows: a Gaussian log density that merges, discounts and compresses."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ppl_models.matrices import column_norms

from ..linalg.dense import DENSE_LIMIT, triangularize
from .origin import shifted_rows, step_to_a_close_fit

SMALL_MATRIX = 10_000  # entries, up to which a dense array is quicker than any sparse one
ONE_GROUP = np.zeros((), int)
_FEWEST = 3  # rows of a group, which are not worth a factorisation of their own
_SPARE_ROWS = 64  # that pile up besides twice the columns, so that a narrow stream seldom factors
_MOST_BLOCKS = 256  # that pile up, since each costs a step of Python whenever the rows are read
_STAYS_SPARSE = 0.05  # a share of nonzeros below which a dense factor would slow each φ down


class RowBlock(NamedTuple):
    """The residuals `matrix @ monomials[keys]`, white once divided by their group's scale."""

    matrix: Any  # dense or CSR
    keys: np.ndarray
    group: np.ndarray  # one for each row, or one for all

    def compressed(self, density: float = 0.0) -> RowBlock:
        """The same sums of squares from fewer rows, for the groups that are tall and this full."""
        labels, place = np.unique(
            np.broadcast_to(self.group, self.matrix.shape[0]), return_inverse=True
        )
        counts, kept, parts = np.bincount(place), np.ones(len(place), bool), []
        order, matrix = np.argsort(place, kind="stable"), sparse.csr_array(self.matrix)
        for number, end in zip(
            np.flatnonzero(counts > _FEWEST), np.cumsum(counts)[counts > _FEWEST], strict=True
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
        if sparse.issparse(self.matrix) or (
            prod(shape) > SMALL_MATRIX and len(keys) > 4 * len(columns)
        ):
            own = sparse.csr_array(self.matrix)
            matrix = sparse.csr_array((own.data, columns[own.indices], own.indptr), shape)
        else:
            matrix = np.zeros(shape)
            matrix[:, columns] = self.matrix
        return RowBlock(matrix, keys, self.group)


def stacked(blocks: Sequence[RowBlock]) -> RowBlock:
    """One sparse block."""
    keys = np.unique(np.concatenate([block.keys for block in blocks]))
    matrix = sparse.vstack([sparse.csr_array(block.over(keys).matrix) for block in blocks], "csr")
    groups = [np.broadcast_to(block.group, block.matrix.shape[0]) for block in blocks]
    return RowBlock(matrix, keys, np.concatenate(groups))


class Rows(NamedTuple):
    """The log density  log_norm + linear · φ − Σ_g (counts[g] log s_g + ½‖rows of g‖² / s_g²).

    Where sampled sites set coefficients φ, the scale s_g is the coefficient φ[g]. A closed form is
    the case without coefficients: `linear` is empty, each s_g is a noise sd or just 1, and every
    block has a column for each coordinate and a last one for the constant. Its coordinates count
    from `origin`, if it has one; `origin.py` says why.
    """

    blocks: tuple[RowBlock, ...]
    log_norm: float
    counts: np.ndarray
    height: int = 0  # the rows of all blocks, kept so that a stream need not count them
    linear: np.ndarray = np.zeros(0)
    origin: np.ndarray | None = None

    @property
    def matrices(self) -> list[Any]:
        return [block.matrix for block in self.blocks]

    def around(self, origin: np.ndarray | None) -> Rows:
        """The same density, with the coordinates counted from another origin."""
        if origin is self.origin:
            return self
        new, old = (0.0 if x is None else x for x in (origin, self.origin))
        shift = np.subtract(new, old)
        blocks = tuple(b._replace(matrix=shifted_rows(b.matrix, shift)) for b in self.blocks)
        return self._replace(blocks=blocks, origin=origin)

    def merged(self, other: Rows) -> Rows:
        """Both densities multiplied. The rows are compressed when they have piled up."""
        origin, blocks = self.origin, self.blocks + other.blocks
        if other.origin is not origin:
            origin, blocks = self._joined_around_one_origin(other)
        height = self.height + other.height
        linear = self.linear + other.linear if len(self.linear) else self.linear
        log_norm, counts = self.log_norm + other.log_norm, self.counts + other.counts
        both = Rows(blocks, log_norm, counts, height, linear, origin)
        columns = len(blocks[0].keys) if blocks else 0
        piled_up = height > 2 * columns + _SPARE_ROWS or len(blocks) >= _MOST_BLOCKS - 1
        return both.compressed() if piled_up else both

    def _joined_around_one_origin(
        self, other: Rows
    ) -> tuple[np.ndarray | None, tuple[RowBlock, ...]]:
        """The one that fits both better: an origin can be far off for rows that it never saw."""
        theirs = other.around(self.origin)
        if theirs._misfit() > other._misfit():
            own = self.around(other.origin)
            if own._misfit() + other._misfit() < self._misfit() + theirs._misfit():
                return other.origin, own.blocks + other.blocks
        return self.origin, self.blocks + theirs.blocks

    def _misfit(self) -> float:
        """The sum of squares at the origin."""
        return sum(column_norms(matrix[:, -1:])[0] ** 2 for matrix in self.matrices)

    def discounted(self, factor: float) -> Rows:
        """The density to the power `factor`."""
        blocks = tuple(RowBlock(m * factor**0.5, keys, group) for m, keys, group in self.blocks)
        log_norm, counts = self.log_norm * factor, self.counts * factor
        return Rows(blocks, log_norm, counts, self.height, self.linear * factor, self.origin)

    def compressed(self) -> Rows:
        """The same density as one block, with fewer rows where that pays."""
        found = self._as_one_block()
        return found.redone_if_close(self.height, lambda at: self.around(at)._as_one_block())

    def redone_if_close(self, height: int, redo: Callable[[np.ndarray], Rows]) -> Rows:
        """These rows, or `redo` around a better origin if compressing `height` rows cost digits."""
        if len(self.linear) or self.height >= height:
            return self
        origin = None
        for matrix, _, group in self.blocks:
            if (step := step_to_a_close_fit(matrix, group, self.counts)) is not None:
                origin = step if origin is None else np.where(step != 0, step, origin)
        if origin is None:
            return self
        return redo(origin if self.origin is None else self.origin + origin)

    @property
    def _is_plain(self) -> bool:
        """Whether a closed form's rows are dense and of one group."""
        return len(self.counts) == 1 and all(type(m) is np.ndarray for m in self.matrices)

    def joined(self) -> Rows:
        """A closed form's rows as one block if they are plain, which spares a step for each."""
        if len(self.blocks) < 2 or not self._is_plain:
            return self
        whole = RowBlock(np.concatenate(self.matrices), self.blocks[0].keys, ONE_GROUP)
        return self._replace(blocks=(whole,))

    def _as_one_block(self) -> Rows:
        keys, groups = self.blocks[0].keys, len(self.counts)
        if len(self.linear):
            whole = stacked(self.blocks).compressed(_STAYS_SPARSE)
        elif self._is_plain:
            (matrix,) = self.joined().matrices
            matrix = triangularize(matrix) if len(matrix) > len(keys) else matrix
            whole = RowBlock(matrix, keys, ONE_GROUP)
        else:
            whole = stacked(self.blocks)
            # A dense factor pays only once the sparse rows have outgrown it several times.
            whole = whole.compressed() if whole.matrix.nnz * groups > 4 * len(keys) ** 2 else whole
        return self._replace(blocks=(whole,), height=whole.matrix.shape[0])

    def squares(self, point: np.ndarray) -> np.ndarray:
        """Each group's sum of squares of a closed form, at z and a final 1."""
        total = np.zeros(len(self.counts))
        point = point if self.origin is None else point - np.append(self.origin, 0.0)
        for matrix, _, group in self.blocks:
            squares = (
                matrix @ point if sparse.issparse(matrix) else np.einsum("ij,j", matrix, point)
            ) ** 2
            total += np.bincount(np.broadcast_to(group, squares.shape), squares, len(total))
        return total

    def column_norms(self, size: int) -> np.ndarray:
        """The length of each coordinate's column."""
        return reduce(np.hypot, map(column_norms, self.matrices), np.zeros(size + 1))[:-1]

    def is_finite(self) -> bool:
        stored = (m if type(m) is np.ndarray else m.data for m, _, _ in self.blocks)
        return isfinite(sum(values.sum() for values in stored) + self.log_norm)
