"""The pairs on which a graph step is solved, and the scan that proves that no other is needed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from ppl_models.signals import Nodes, ends_of, pair_keys, permitted_keys

ALL_PAIRS = 400  # nodes, up to which every pair is a candidate, as there are too few to scan for
BLOCK = 2**22  # entries (32 MB) of the distance matrix that exist at a time
CACHED = 2**16  # entries of differences that are formed at a time, to stay in the processor's cache
GRAM_SPEEDUP = 60  # entries of a Gram matrix that cost about as much as one pair taken alone
MAX_GRAM = 8 * BLOCK  # entries (256 MB), beyond which the pairs are taken alone regardless
MAX_CANDIDATES = 10_000_000  # pairs, since a graph step holds many arrays of that length


class Candidates:
    """A growing set of pairs that may be edges. Every `points` has one row for each node.

    Attributes:
        source, target: the two nodes of each pair, with source < target.
        exhaustive: whether the set holds every permitted pair, so that it never grows.
    """

    def __init__(self, nodes: Nodes, allowed: Any, forbidden: Any) -> None:
        self.size = size = len(nodes)
        self.exhaustive = allowed is not None or size <= ALL_PAIRS
        self._keys = barred = np.zeros(0, np.int64)
        if self.exhaustive:
            self._keys = permitted_keys(nodes, allowed, forbidden)
        else:
            barred = barred if forbidden is None else pair_keys(forbidden, nodes, "forbidden")
            half = sparse.csr_array((np.ones(len(barred)), np.divmod(barred, size)), (size, size))
            self._barred = half + half.T + sparse.eye_array(size)
        self.source, self.target = ends_of(self._keys, size)

    def distances(self, points: np.ndarray) -> np.ndarray:
        """The squared distance of each pair."""
        if self.size**2 < min(GRAM_SPEEDUP * len(self._keys), MAX_GRAM):
            # From SciPy's BLAS, like the solves around it: two thread pools slow each other.
            gram = blas.dsyrk(1.0, points, lower=True).T
            norms = gram.diagonal().copy()
            return np.maximum(
                norms[self.source] + norms[self.target] - 2 * gram.take(self._keys), 0
            )
        return np.concatenate([np.einsum("et,et->e", x, x) for x in self._differences(points)])

    def shared_distances(self, points: np.ndarray) -> np.ndarray:
        """Each pair's squared distance over the entries that are not NaN, and how many are NaN."""
        return np.hstack(
            [(np.nansum(x * x, axis=1), np.isnan(x).sum(axis=1)) for x in self._differences(points)]
        )

    def _differences(self, points: np.ndarray) -> Iterator[np.ndarray]:
        step = max(1, CACHED // points.shape[1])
        for start in range(0, len(self._keys), step):
            part = slice(start, start + step)
            yield points[self.source[part]] - points[self.target[part]]

    def add_nearest(self, points: np.ndarray, count: int) -> None:
        """Add each node's nearest neighbours."""
        if not self.exhaustive:
            self._require_room(self.size * count // 2)
            self._scan(points, np.zeros(self.size), -np.inf, count)

    def add_within(self, points: np.ndarray, reach: np.ndarray, count: int) -> bool:
        """Add pairs whose squared distance is below reach_i + reach_j; say if any was missing.

        Far from the optimum nearly every pair qualifies, so a node adds its best `count` at most.
        """
        while True:
            known = len(self._keys)
            complete = self._scan(points, reach, 0.0, count)
            if complete or len(self._keys) > known:
                return len(self._keys) > known
            count *= 4

    def _scan(self, points: np.ndarray, reach: np.ndarray, least: float, count: int) -> bool:
        """Add the pairs whose score, reach_i + reach_j − distance, is over `least`.

        A node adds its best `count` at most. Returns whether no node had more than that.
        """
        size, complete = self.size, True
        credit = reach - np.einsum("nt,nt->n", points, points)
        right = np.column_stack([2 * points, credit])
        found, step = [self._keys], max(1, BLOCK // size)
        for start in range(0, size, step):
            block = slice(start, start + step)
            first = start if least > -np.inf else 0  # a threshold is symmetric, so half will do
            # With a node's own credit, this is reach_i + reach_j − ‖y_i − y_j‖².
            scores = np.column_stack([points[block], np.ones(len(credit[block]))]) @ right[first:].T
            scores[self._barred[block][:, first:].nonzero()] = -np.inf
            hits = scores > (least - credit[block])[:, None]
            crowded = np.flatnonzero(np.count_nonzero(hits, axis=1) > count)
            for row in crowded:
                hits[row] = False
                hits[row, np.argpartition(scores[row], -count)[-count:]] = True
            complete &= not len(crowded)
            rows, columns = np.divmod(np.flatnonzero(hits), size - first)
            rows, columns = rows + start, columns + first
            found.append(np.minimum(rows, columns) * size + np.maximum(rows, columns))
            # A pair can be listed three times: as known, and from each of its ends.
            self._require_room(sum(map(len, found)) // 3)
        keys = np.sort(np.concatenate(found))
        self._keys = keys[np.diff(keys, prepend=-1) > 0]
        self.source, self.target = ends_of(self._keys, size)
        return complete

    def _require_room(self, pairs: int) -> None:
        if pairs > MAX_CANDIDATES:
            raise ValueError(
                f"This graph on {self.size:,} nodes needs over {MAX_CANDIDATES:,} candidate edges. "
                "Ask for a sparser one, with a smaller beta or degree."
            )
