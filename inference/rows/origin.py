"""Count the coordinates from an origin that fits the data, where the terms of a residual cancel.

A factorisation rounds each column in its sixteenth digit. If y is a time stamp with microseconds of
noise, that is as large as the noise. Counted from a point near the answer, all the terms are small.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import spsolve_triangular

from ppl_models.matrices import column_norms

from ..linalg.accurate import EPSILON, accurate_product, accurate_sum, product_in_parts
from ..tracing import forms
from ..tracing.forms import Block, Form, PerEntry

_UNSEEN = 1e-4  # noise sds; a rounding error so small moves no mean or evidence that matters
_REDUNDANT = 1e-12  # of its column's length; a smaller pivot may be rounding error


def rounding_shows(terms: np.ndarray, noise: np.ndarray) -> bool:
    """Whether columns of these lengths, each times its coordinate, are too large for this noise."""
    return bool((EPSILON * np.abs(terms) > _UNSEEN * noise).any())


def step_to_a_close_fit(matrix: Any, group: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    """The least-squares point of compressed rows, if they fit it so closely that rounding shows.

    Rows that are not triangular give a point that fits badly, and so None.
    """
    size, norms = matrix.shape[1] - 1, column_norms(matrix)
    columns, rows = np.unique((matrix != 0).argmax(1), return_index=True)
    kept = (columns < size) & (np.abs(matrix[rows, columns]) > _REDUNDANT * norms[columns])
    columns, rows, point = columns[kept], rows[kept], np.eye(1, size + 1, size)[0]
    if not len(rows):
        return None
    pivots, group = matrix[rows], np.broadcast_to(group, matrix.shape[0])
    with np.errstate(all="ignore"):
        if len(rows) < size:  # of redundant columns, the most like b takes the offset: an intercept
            along = (matrix @ point) @ matrix[:, :-1] / norms[:-1]
            cosines = np.nan_to_num(np.abs(along) / norms[-1]).round(6)
            best = np.flatnonzero(cosines == cosines.max())[-1]
            point[best] = -along[best] / norms[best]
        upper, right = pivots[:, columns], -(pivots @ point)
        if sparse.issparse(matrix):
            point[columns] += spsolve_triangular(upper, right, lower=False)
        else:
            point[columns] += solve_triangular(upper, right, check_finite=False)
        squares = np.bincount(group, (matrix @ point) ** 2, len(counts))
        # A known noise sd is 1 here, however badly the rows fit.
        noise = np.minimum(np.sqrt(squares / counts), 1.0)
        by_column = np.full(size, np.fmin.reduce(noise))
        by_column[columns] = noise[group[rows]]
        close = rounding_shows((norms * point)[:-1], by_column)
        close = close and np.sqrt(squares.sum()) <= norms[-1]
    return point[:-1] if close else None


def shifted_rows(matrix: Any, shift: np.ndarray) -> Any:
    """The rows [A b] as [A, A shift + b]."""
    residuals = accurate_product(matrix, np.append(shift, 1.0))[:, None]
    if sparse.issparse(matrix):
        return sparse.hstack([matrix[:, :-1], sparse.csr_array(residuals)], "csr")
    return np.hstack([matrix[:, :-1], residuals])


def shifted_monomials(
    matrix: sparse.csr_array, keys: np.ndarray, shift: np.ndarray
) -> tuple[Any, np.ndarray]:
    """The same for rows over monomials φ[c] · z[j], which have a constant for each coefficient."""
    entries, width = matrix.tocoo(), len(shift) + 1
    coefficient, coordinate = np.divmod(keys[entries.col], width)
    pairs, pair = np.unique(coefficient * matrix.shape[0] + entries.row, return_inverse=True)
    by_pair = sparse.csr_array((entries.data, (pair, coordinate)), shape=(len(pairs), width))
    own_coefficient, row = np.divmod(pairs, matrix.shape[0])
    kept = coordinate < len(shift)
    found, keys = forms.gathered(
        matrix.shape[0],
        np.append(entries.row[kept], row),
        np.append(keys[entries.col[kept]], own_coefficient * width + len(shift)),
        np.append(entries.data[kept], accurate_product(by_pair, np.append(shift, 1.0))),
    )
    return found, keys[:, 0]


def shifted_form(form: Form, shift: np.ndarray) -> Form:
    """The same for a form of the coordinates, which keeps its shared matrices."""
    constant, point = len(shift), np.append(shift, 1.0)
    single = tuple(term for term in form.terms if isinstance(term, PerEntry))
    blocks = [term for term in form.terms if isinstance(term, Block)]
    blocks.append(forms.gathered(form.size, *forms.entries(Form(form.shape, single))))
    with np.errstate(all="ignore"):  # a masked row may hold anything
        value = accurate_sum(
            np.stack(lanes, 1).ravel()
            for matrix, keys in blocks
            for lanes in zip(*(product_in_parts(matrix, point[k]) for k in keys.T), strict=True)
        )
    terms = [_without(term, constant) for term in form.terms if (term.keys != constant).any()]
    return Form(form.shape, (*terms, PerEntry(np.asarray(constant), value.reshape(form.shape))))


def _without(term: forms.Term, key: int) -> forms.Term:
    if not (term.keys == key).any():
        return term
    if isinstance(term, PerEntry):
        return PerEntry(term.keys, np.where(term.keys == key, 0.0, term.values))
    matrix, keys = forms.one_lane(term)
    others = np.flatnonzero(keys != key)
    return Block(matrix[:, others], keys[others])
