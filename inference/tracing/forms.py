"""Arrays whose entries are linear combinations of monomials.

A monomial is one Gaussian coordinate (or none) times one coefficient (or none), where a
coefficient is a function of the sampled sites. Each has an integer key; see `Monomials`.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

# These four choose between two ways to the same result, by their cost.
_QUICK_SORT = 1000  # keys; fewer are sorted faster than a table of them is made
_DENSE_SLACK = 4  # a dense table is used if it is at most so many times the size of its source
_MOST_TERMS = 8  # a longer sum is merged, so that a loop's cost stays linear in its steps
_LARGE_BLOCK = 100_000  # entries; a larger dense block would be slow to copy into a sparse one


class PerEntry(NamedTuple):
    """One monomial in each entry. Both arrays broadcast to the form's shape."""

    keys: np.ndarray
    values: np.ndarray


class Block(NamedTuple):
    """`matrix @ monomials[keys]`, flattened. Each column of `keys` is one lane, as in `X @ W`."""

    matrix: Any  # dense or CSR; a dense one may be the user's own array, so it is never written
    keys: np.ndarray  # (columns of the matrix, lanes)


Term = PerEntry | Block


class Form(NamedTuple):
    """A sum of terms."""

    shape: tuple[int, ...]
    terms: tuple[Term, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)


def compact(array: np.ndarray) -> np.ndarray:
    """The smallest view that broadcasts to `array`."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def spread(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` broadcast to `shape`, then flattened."""
    return (array if array.shape == shape else np.broadcast_to(array, shape)).reshape(-1)


def one_lane(block: Block) -> Block:
    """The same block with one column of keys, and so a matrix that is block-diagonal and sparse."""
    lanes = block.keys.shape[1]
    if lanes == 1:
        return block
    matrix = sparse.kron(sparse.csr_array(block.matrix), sparse.eye_array(lanes), format="csr")
    return Block(matrix, block.keys.reshape(-1, 1))


def entries(form: Form) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The flat position, key and value of every nonzero."""
    found = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for term in form.terms:
        if isinstance(term, PerEntry):
            keys, values = (spread(array, form.shape) for array in term)
            rows = np.flatnonzero(values)
            found.append((rows, keys[rows], values[rows]))
        else:
            matrix, keys = one_lane(term)
            matrix = sparse.coo_array(matrix)
            found.append((matrix.row, keys[matrix.col, 0], matrix.data))
    rows, keys, values = map(np.concatenate, zip(*found, strict=True))
    return rows, keys, values


def is_finite(form: Form) -> bool:
    """Whether all the numbers in a form are finite."""
    stored: list[Any] = [t.values if isinstance(t, PerEntry) else t.matrix for t in form.terms]
    return all(np.isfinite(x.data if sparse.issparse(x) else x).all() for x in stored)


def renumber(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and each key's place among them."""
    if keys.size < _QUICK_SORT or keys.max() > _DENSE_SLACK * keys.size:
        return np.unique(keys, return_inverse=True)
    present = np.zeros(keys.max() + 1, bool)
    present[keys] = True
    return np.flatnonzero(present), (np.cumsum(present) - 1)[keys]


def gathered(size: int, rows: np.ndarray, keys: np.ndarray, values: np.ndarray) -> Block:
    """The sparse block that has these entries, with repeats added up."""
    keys, columns = renumber(keys)
    matrix = sparse.csr_array((values, (rows, columns)), shape=(size, len(keys)))
    matrix.eliminate_zeros()
    return Block(matrix, keys[:, None])


def moved(form: Form, move: Callable[[np.ndarray], np.ndarray]) -> Form:
    """Apply a function that only picks out and repeats entries."""
    terms: list[Term] = []
    shape, source = None, None
    for term in form.terms:
        if isinstance(term, PerEntry):
            shape = np.shape(out := move(np.broadcast_to(term.keys, form.shape)))
            keys = term.keys.reshape(()) if term.keys.size == 1 else compact(np.asarray(out))
            values = term.values.reshape(()) if term.values.size == 1 else None
            if values is None:
                values = compact(np.asarray(move(np.broadcast_to(term.values, form.shape))))
            terms.append(PerEntry(keys, values))
        else:
            if source is None:
                source = np.asarray(move(np.arange(form.size).reshape(form.shape)))
            matrix, keys = one_lane(term)
            shape = source.shape
            terms.append(Block(matrix[source.ravel()], keys))
    assert shape is not None
    return Form(shape, tuple(terms))


def reshaped(form: Form, shape: tuple[int, ...]) -> Form:
    """The same entries in another shape."""
    if shape == form.shape:
        return form

    def again(array: np.ndarray) -> np.ndarray:
        if array.size == 1:
            return array.reshape(())
        return compact(np.broadcast_to(array, form.shape).reshape(shape))

    terms = (PerEntry(*map(again, t)) if isinstance(t, PerEntry) else t for t in form.terms)
    return Form(shape, tuple(terms))


def broadcast(form: Form, shape: tuple[int, ...]) -> Form:
    """The form, broadcast to a shape."""
    if form.shape == shape or all(isinstance(term, PerEntry) for term in form.terms):
        return Form(shape, form.terms)
    if form.size == prod(shape):
        return reshaped(form, shape)
    return moved(form, lambda array: np.broadcast_to(array, shape))


def joined(forms: Sequence[Form]) -> Form:
    """The entries of all the forms, in one flat form."""
    size = sum(form.size for form in forms)
    if all(isinstance(term, PerEntry) for form in forms for term in form.terms):
        terms = []
        for slot in range(max(len(form.terms) for form in forms)):
            # A form with fewer terms repeats its first keys, with nothing on them.
            parts = [
                f.terms[slot] if slot < len(f.terms) else PerEntry(f.terms[0].keys, np.zeros(()))
                for f in forms
            ]
            flat = [[spread(a, f.shape) for a in p] for f, p in zip(forms, parts, strict=True)]
            terms.append(PerEntry(*map(np.concatenate, zip(*flat, strict=True))))
        return Form((size,), tuple(terms))
    found, start = [], 0
    for form in forms:
        rows, keys, values = entries(form)
        found.append((rows + start, keys, values))
        start += form.size
    return Form((size,), (gathered(size, *map(np.concatenate, zip(*found, strict=True))),))


def added(first: Form, second: Form, shape: tuple[int, ...]) -> Form:
    """The sum of two forms, broadcast to `shape`."""
    terms = list(broadcast(first, shape).terms)
    for term in broadcast(second, shape).terms:
        for i, other in enumerate(terms if type(term) is PerEntry and term.keys.size == 1 else ()):
            if type(other) is PerEntry and other.keys.size == 1 and other.keys == term.keys:
                terms[i] = PerEntry(other.keys, np.asarray(other.values + term[1]))
                break
        else:
            terms.append(term)
    if len(terms) > _MOST_TERMS:  # merge all but the large dense terms
        large = [isinstance(t[0], np.ndarray) and t[0].size > _LARGE_BLOCK for t in terms]
        kept = [t for t, big in zip(terms, large, strict=True) if big and isinstance(t, Block)]
        rest = Form(shape, tuple(t for t in terms if not any(t is k for k in kept)))
        terms = [*kept, gathered(rest.size, *entries(rest))]
    return Form(shape, tuple(terms))


def scaled(form: Form, factor: np.ndarray, shape: tuple[int, ...]) -> Form:
    """The entrywise product with numbers."""
    factor, terms = compact(np.asarray(factor)), []
    for term in broadcast(form, shape).terms:
        if isinstance(term, PerEntry):
            unit = term.values.shape == () and term.values == 1
            term = PerEntry(term.keys, factor if unit else np.asarray(term.values * factor))
        elif factor.size == 1:
            term = term if factor == 1 else Block(term.matrix * factor.item(), term.keys)
        else:
            by_row = spread(factor, shape).reshape(-1, term.keys.shape[1])
            if (by_row != by_row[:, :1]).any():
                term, by_row = one_lane(term), by_row.reshape(-1, 1)
            term = Block(scale_rows(term.matrix, by_row[:, 0]), term.keys)
        terms.append(term)
    return Form(shape, tuple(terms))


def scale_rows(matrix: Any, factors: np.ndarray) -> Any:
    """A dense or CSR matrix with each row multiplied by its factor."""
    if not sparse.issparse(matrix):
        return matrix * factors[:, None]
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def collected(form: Form, destination: np.ndarray, shape: tuple[int, ...]) -> Form:
    """Add each entry to the flat position that `destination` gives it; -1 drops it."""
    rows, keys, values = entries(form)
    rows = spread(destination, form.shape)[rows]
    kept = rows >= 0
    return Form(shape, (gathered(prod(shape), rows[kept], keys[kept], values[kept]),))


def summed(form: Form, axes: Sequence[int]) -> Form:
    """The sum over some axes."""
    shape = tuple(n for axis, n in enumerate(form.shape) if axis not in axes)
    trailing = sorted(axes) == list(range(len(shape), len(form.shape)))
    terms: list[Term] = []
    for term in form.terms:
        keys = compact(np.broadcast_to(term.keys, form.shape)) if type(term) is PerEntry else None
        if keys is not None and keys.size == 1:
            total = np.broadcast_to(term[1], form.shape).sum(tuple(axes))
            terms.append(PerEntry(keys.reshape(()), np.asarray(total)))
        elif keys is not None and trailing and prod(keys.shape[: len(shape)]) == 1:
            keys = spread(keys.reshape(keys.shape[len(shape) :]), form.shape[len(shape) :])
            matrix = spread(term[1], form.shape).reshape(prod(shape), len(keys))
            terms.append(Block(matrix, keys[:, None]))  # (X * w).sum(-1) is X @ w
        else:
            destination = np.expand_dims(np.arange(prod(shape)).reshape(shape), tuple(axes))
            terms += collected(Form(form.shape, (term,)), destination, shape).terms
    return Form(shape, tuple(terms))


def multiplied(matrix: np.ndarray, form: Form) -> Form:
    """`matrix @ form` for a form of shape (k, lanes). `X @ w` keeps `X` itself."""
    lanes, terms = form.shape[1], list[Term]()
    for term in form.terms:
        if isinstance(term, PerEntry) and term.keys.size == 1:
            values = np.broadcast_to(term.values, form.shape)
            terms.append(PerEntry(term.keys, matrix @ values))
        elif isinstance(term, PerEntry) and term.values.shape[-1:] in [(), (1,)]:
            unit = term.values.size == 1 and term.values == 1
            keys = spread(term.keys, form.shape).reshape(form.shape)
            terms.append(Block(matrix if unit else matrix * term.values.ravel(), keys))
        else:
            inner, keys = gathered(form.size, *entries(Form(form.shape, (term,))))
            if lanes == 1 and inner.shape[1] <= _DENSE_SLACK * inner.shape[0]:
                terms.append(Block(matrix @ inner.toarray(), keys))
            else:
                outer = one_lane(Block(matrix, np.zeros(form.shape, int))).matrix
                terms.append(Block(sparse.csr_array(outer) @ inner, keys))
    return Form((len(matrix), lanes), tuple(terms))


def value(form: Form, monomials: np.ndarray) -> np.ndarray:
    """The form's entries, given the value for each key."""
    total = np.zeros(form.shape)
    for term in form.terms:
        if isinstance(term, PerEntry):
            total += term.values * monomials[term.keys]
        else:
            total += (term.matrix @ monomials[term.keys]).reshape(form.shape)
    return total
