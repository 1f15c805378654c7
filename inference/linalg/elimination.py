"""Sparse Cholesky for many values of a few parameters at once.

Each entry of the precision is a fixed linear combination of some values. Coordinates that are not
coupled to each other (the schools, then the districts) are eliminated a whole level at a time, and
what remains is dense. Entries that are multiples of each other share their products, so a level
costs little more than its number of distinct group sizes.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .arrays import Arrays, summing

PAIR_LIMIT = 2 * 10**7  # updates that one level may make
_SMALL = 8  # coordinates that are left to the dense factorisation in any case
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, which scatters a hash's bits


class _Level(NamedTuple):
    chosen: np.ndarray  # positions among the coordinates still there
    rest: np.ndarray
    back: np.ndarray  # from the chosen and then the rest, to their first order
    classes: sparse.csr_array  # from values to the distinct entries, up to a factor
    pivots: tuple[np.ndarray, np.ndarray]  # class and factor, for each chosen coordinate
    ratios: np.ndarray  # (2, kinds): the classes of an entry and of its pivot
    # The entries of one chosen coordinate that share a ratio make a term.
    owner: np.ndarray  # for each term, its chosen coordinate
    kind: np.ndarray  # and its ratio
    couplings: sparse.csr_array  # the entries' factors, by remaining coordinate and term
    transposed: sparse.csr_array
    gathering: sparse.csr_array  # sums the terms by chosen coordinate
    products: np.ndarray  # (2, new values): a ratio and a class
    units: np.ndarray  # (new values, 1): the number that each product is multiplied by


class Triangle(NamedTuple):
    """The factor L of Q = L Lᵀ. The last axis of each array is the batch."""

    ratios: list[Any]  # for each level
    roots: list[Any]  # of each level's pivots
    tail: Any  # the lower factor of the dense rest
    log_det: Any  # of Q
    least: Any  # pivot, relative to its entry on the diagonal


class Elimination:
    """The plan for a symmetric matrix whose entry (i ≥ j) is `weights[k] @ values`.

    Coordinates of a higher `rank` are eliminated first.
    """

    def __init__(
        self, i: np.ndarray, j: np.ndarray, weights: sparse.csr_array, rank: np.ndarray
    ) -> None:
        self.levels: list[_Level] = []
        self.widest = weights.shape[1]
        self._diagonal = (
            summing(i[i == j], np.flatnonzero(i == j), 1.0, (len(rank), len(i))) @ weights
        )
        while len(rank) > _SMALL and (chosen := _independent(i, j, rank)).any():
            i, j, weights = self._eliminate(i, j, weights, chosen)
            rank = rank[~chosen]
        self.tail = len(rank)
        self._entries = i, j, weights
        self._dense: sparse.csr_array | None = None
        self.widest = max(self.widest, self.tail**2)

    def _eliminate(
        self, i: np.ndarray, j: np.ndarray, weights: sparse.csr_array, chosen: np.ndarray
    ) -> tuple:
        count, left = int(chosen.sum()), int((~chosen).sum())
        place = np.where(chosen, np.cumsum(chosen), np.cumsum(~chosen)) - 1
        touched = chosen[i] | chosen[j]
        pivots, edges = np.flatnonzero(touched & (i == j)), np.flatnonzero(touched & (i != j))
        pivots = pivots[np.argsort(i[pivots])]
        own = chosen[i[edges]]
        owner, other = (place[np.where(side, i[edges], j[edges])] for side in (own, ~own))
        order = np.lexsort((other, owner))
        edges, owner, other = edges[order], owner[order], other[order]
        classes, kind, factor = _classes(weights[np.concatenate([pivots, edges])])
        (pivot_kind, kind), (pivot_factor, factor) = (np.split(x, [count]) for x in (kind, factor))

        # Every pair of one coordinate's neighbours gets −a·b/pivot.
        within = np.arange(len(owner)) - np.searchsorted(owner, owner) + 1
        a = np.repeat(np.arange(len(owner)), within)
        b = a - (np.arange(len(a)) - np.repeat(np.cumsum(within) - within, within))
        n = classes.shape[0]
        ratios, ratio = np.unique(kind * n + pivot_kind[owner], return_inverse=True)
        products, value = np.unique(ratio[a] * n + kind[b], return_inverse=True)
        relative = factor / pivot_factor[owner]
        kept = weights[np.flatnonzero(~touched)].tocoo()
        kept_keys = (place[i] * left + place[j])[~touched]
        keys, row = np.unique(
            np.concatenate([kept_keys[kept.row], other[a] * left + other[b]]), return_inverse=True
        )
        columns = np.concatenate([kept.col, weights.shape[1] + value])
        # Each new value takes over its largest weight. Else a chain squares them at every level.
        updates, units = -relative[a] * factor[b], np.zeros(len(products))
        np.maximum.at(units, value, np.abs(updates))
        data = np.concatenate([kept.data, updates / np.where(units > 0, units, 1.0)[value]])
        terms, term = np.unique(owner * len(ratios) + ratio, return_inverse=True)
        term_owner, term_kind = np.divmod(terms, max(len(ratios), 1))
        couplings = summing(other, term, relative, (left, len(terms)))
        level = _Level(
            chosen=np.flatnonzero(chosen),
            rest=np.flatnonzero(~chosen),
            back=np.where(chosen, place, count + place),
            classes=classes,
            pivots=(pivot_kind, pivot_factor),
            ratios=np.array(np.divmod(ratios, n)),
            owner=term_owner,
            kind=term_kind,
            couplings=couplings,
            transposed=couplings.T.tocsr(),
            gathering=summing(term_owner, np.arange(len(terms)), 1.0, (count, len(terms))),
            products=np.array(np.divmod(products, n)),
            units=units[:, None],
        )
        self.levels.append(level)
        shape = (len(keys), weights.shape[1] + len(products))
        self.widest = max(self.widest, shape[1], len(terms))
        return *np.divmod(keys, left), summing(row, columns, data, shape)

    def factor(self, on: Arrays, values: Any) -> Triangle:
        """For `values` of shape (V, batch)."""
        xp, entries, roots, least = on.xp, [], [], 1.0
        diagonal = on.product(self._diagonal, values)
        for level in self.levels:
            classes = on.product(level.classes, values)
            pivots = classes[level.pivots[0]] * level.pivots[1][:, None]
            ratios = classes[level.ratios[0]] / classes[level.ratios[1]]
            values = xp.concatenate(
                [values, level.units * ratios[level.products[0]] * classes[level.products[1]]]
            )
            least = xp.minimum(least, (pivots / diagonal[level.chosen]).min(0))
            diagonal = diagonal[level.rest]
            entries.append(ratios)
            roots.append(xp.sqrt(pivots))
        lower = on.cholesky(self._tail_matrix(on, values))
        last = xp.diagonal(lower, 0, 1, 2).T
        least = xp.minimum(least, (last**2 / diagonal).min(0, initial=1.0))
        log_det = 2 * sum(xp.log(x).sum(0) for x in (*roots, last))
        return Triangle(entries, roots, lower.transpose(1, 2, 0), log_det, least)

    def forward(self, on: Arrays, triangle: Triangle, right: Any) -> Any:
        """L⁻¹ right, for `right` of shape (size, batch, p)."""
        parts = []
        for level, ratios, roots in zip(self.levels, *triangle[:2], strict=True):
            own = right[level.chosen]
            terms = ratios[level.kind][..., None] * own[level.owner]
            right = right[level.rest] - on.product(level.couplings, terms)
            parts.append(own / roots[..., None])
        last = on.solve(triangle.tail.transpose(2, 0, 1), right.transpose(1, 0, 2), lower=True)
        return on.xp.concatenate([*parts, last.transpose(1, 0, 2)])

    def backward(self, on: Arrays, triangle: Triangle, half: Any) -> Any:
        """L⁻ᵀ half, which is N(0, Q⁻¹) if `half` is white noise."""
        end = len(half) - self.tail
        found = on.solve(triangle.tail.T, half[end:].transpose(1, 0, 2), lower=False)
        found = found.transpose(1, 0, 2)
        for level, ratios, roots in [*zip(self.levels, *triangle[:2], strict=True)][::-1]:
            own = half[end - len(roots) : end] / roots[..., None]
            terms = ratios[level.kind][..., None] * on.product(level.transposed, found)
            found = on.xp.concatenate([own - on.product(level.gathering, terms), found])[level.back]
            end -= len(roots)
        return found

    def _tail_matrix(self, on: Arrays, values: Any) -> Any:
        """The lower triangle, of shape (batch, tail, tail)."""
        if self._dense is None:
            i, j, weights = self._entries
            shape = (self.tail**2, len(i))
            self._dense = summing(i * self.tail + j, np.arange(len(i)), 1.0, shape) @ weights
        return on.product(self._dense, values).T.reshape(values.shape[1], self.tail, self.tail)


def _independent(i: np.ndarray, j: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """Uncoupled coordinates that are cheaper to eliminate alone than in the dense rest."""
    size, off = len(rank), i != j
    u, v = np.concatenate([i[off], j[off]]), np.concatenate([j[off], i[off]])
    degree = np.bincount(u, minlength=size)
    shuffled = np.random.default_rng(0).permutation(size)
    priority = np.argsort(np.lexsort((shuffled, degree, -rank)))
    # Alone, a coordinate costs its degree squared at sparse speed, and in the rest about size².
    open_ = (degree < max(size / 6, min(size / 2, 12))) & (np.bincount(i[~off], minlength=size) > 0)
    chosen = np.zeros(size, bool)
    for _ in range(4):
        beaten = np.zeros(size, bool)
        beaten[u[open_[v] & (priority[v] < priority[u])]] = True
        chosen |= open_ & ~beaten
        open_ &= ~chosen
        open_[u[chosen[v]]] = False
    # A level that takes under a tenth of the coordinates costs more Python than it saves.
    worthwhile = chosen.sum() >= size / 10 and (degree[chosen] ** 2).sum() / 2 <= PAIR_LIMIT
    return chosen & worthwhile


def _classes(rows: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """The distinct rows once each starts with 1, which of them each row is, and its factor."""
    rows.sort_indices()
    factor = rows.data[rows.indptr[:-1]]
    factor = np.where(factor == 0, 1.0, factor)
    rows.data = rows.data / np.repeat(factor, np.diff(rows.indptr))
    salt = np.random.default_rng(0).integers(2**64, size=(2, rows.shape[1]), dtype=np.uint64)
    bits = (rows.data.view(np.uint64) ^ salt[0, rows.indices]) * (salt[1, rows.indices] | 1)
    bits = (bits ^ (bits >> 31)) * _MIXER
    _, first, kind = np.unique(np.add.reduceat(bits ^ (bits >> 29), rows.indptr[:-1]), True, True)
    if (rows[first[kind]] != rows).nnz:  # two hashes collided, or a NaN equals nothing
        return rows, np.arange(rows.shape[0]), factor
    return rows[first], kind, factor
