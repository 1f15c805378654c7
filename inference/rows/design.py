"""A linear form as a design matrix, which is made only a few rows at a time."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ppl_models.matrices import to_dense

from ..tracing import forms
from ..tracing.forms import Block, Form, PerEntry
from ..tracing.interpreter import Interpreter

FULL = 0.25  # a share of nonzeros from which dense rows are quicker than sparse ones
_GRAM_ROWS = 4096  # at a time, which keeps them in the cache


class Design:
    """A form as a matrix with a column for each key, made a few rows at a time."""

    def __init__(self, form: Form, keys: np.ndarray | None = None) -> None:
        self.form = form
        if keys is None:
            keys = np.concatenate([term.keys.ravel() for term in form.terms])
            keys = forms.renumber(keys)[0]
        self.keys = keys

    @property
    def is_full(self) -> bool:
        """Whether its rows are better held dense than sparse."""
        stored = (
            self.form.size if isinstance(t, PerEntry) else t.matrix.size * t.keys.shape[1]
            for t in self.form.terms
        )
        return sum(stored) >= FULL * max(self.form.size * len(self.keys), 1)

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
        for start in range(0, size, _GRAM_ROWS):
            others = rest.dense(part := slice(start, min(start + _GRAM_ROWS, size)))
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
        return self.dense(rows) if self.is_full else self.sparse[rows]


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
