"""The keys of monomials, and the coefficients that they hold."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from . import forms
from .expressions import Expressions, expression
from .forms import Block, Form, PerEntry, Term
from .program import Program

# How two coefficients make a third. A gate gives the first where the second is 1, and zero where
# it is 0, even if the first is then NaN.
TIMES, OVER, GATE = 1, -1, 0


_SHALLOW, _BRANCHING = 3, 8  # a depth that plain models reach, and how much wider one may get


class RecursionTooWide(ValueError):
    """The coefficients multiply with each step, as in exponential smoothing with a trend."""


class Algebra(NamedTuple):
    """What coefficients are computed in: JAX's numbers, or the names of expressions."""

    xp: Any
    one: np.ndarray
    combined: Callable[[Any, Any, int], Any]


class Monomials:
    """The monomial φ[c]·z[j] has the key c·(size + 1) + j, where φ[0] = 1 and z[size] = 1.

    A coefficient φ[c] is an entry of a value that depends on the sampled sites alone, or the
    product, ratio or gate of two earlier coefficients.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.count = 1
        self._one = np.asarray(size)
        self._entries: dict[int, int] = {}  # the first coefficient of each variable
        self._products: dict[tuple[int, int, int], int] = {}  # by (left, right, how)
        self._depths: dict[int, int] = {}  # of the products: how many steps make each
        self._at_depth: Counter[int] = Counter()

    def split(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficient and the coordinate of each key."""
        return np.divmod(keys, self.size + 1)

    def constant(self, values: np.ndarray) -> Form:
        values = np.asarray(values, dtype=np.float64)
        return Form(values.shape, (PerEntry(self._one, forms.compact(values)),))

    def coordinates(self, start: int, shape: tuple[int, ...]) -> Form:
        keys = np.arange(start, start + prod(shape)).reshape(shape)
        return Form(shape, (PerEntry(keys, np.ones(())),))

    def entries(self, variable: int, shape: tuple[int, ...]) -> Form:
        """A coefficient for each entry of a variable."""
        if variable not in self._entries:
            self._entries[variable] = self.count
            self.count += prod(shape)
        numbers = self._entries[variable] + np.arange(prod(shape)).reshape(shape)
        keys = np.asarray(numbers * (self.size + 1) + self.size)
        return Form(shape, (PerEntry(keys, np.ones(())),))

    def combine(self, keys: np.ndarray, coefficients: np.ndarray, how: int) -> np.ndarray:
        """The keys of monomials multiplied, divided or gated by coefficients."""
        own, coordinate = self.split(keys)
        if how != OVER and not own.any():
            return np.asarray(coefficients * (self.size + 1) + coordinate)
        known = self.count
        pairs = np.asarray(own * known + coefficients)
        distinct, place = forms.renumber(pairs.ravel())
        numbers = [self._product(p // known, p % known, how) for p in distinct.tolist()]
        numbers_by_entry = np.array(numbers, int)[place].reshape(pairs.shape)
        return np.asarray(numbers_by_entry * (self.size + 1) + coordinate)

    def reciprocals(self, coefficients: np.ndarray) -> np.ndarray:
        """The coefficients that are one over these."""
        return self.split(self.combine(self._one, coefficients, OVER))[0]

    def times(self, form: Form, factor: PerEntry, how: int, shape: tuple[int, ...]) -> Form:
        """A form multiplied, divided or gated, entry by entry, by one coefficient each."""
        coefficients = self.split(factor.keys)[0]
        terms: list[Term] = []
        numbers = 1 / factor.values if how == OVER else factor.values
        for term in forms.scaled(form, numbers, shape).terms:
            if isinstance(term, PerEntry):
                terms.append(PerEntry(self.combine(term.keys, coefficients, how), term.values))
            elif coefficients.size == 1:
                terms.append(Block(term.matrix, self.combine(term.keys, coefficients.item(), how)))
            else:
                rows, keys, values = forms.entries(Form(shape, (term,)))
                keys = self.combine(keys, forms.spread(coefficients, shape)[rows], how)
                terms.append(forms.gathered(prod(shape), rows, keys, values))
        return Form(shape, tuple(terms))

    def evaluator(self, wanted: np.ndarray) -> tuple[list[int], Callable[..., Any]]:
        """The variables that some coefficients need, and `f(algebra, their values) -> φ`."""
        factors = {number: key for key, number in self._products.items()}
        needed = {0, *wanted.tolist()}
        for number in reversed(factors):
            if number in needed:
                needed.update(factors[number][:2])
        depth: dict[int, int] = {}
        levels: dict[tuple[int, int], list[int]] = {}
        for number, (left, right, how) in factors.items():
            if number in needed:
                depth[number] = 1 + max(depth.get(left, 0), depth.get(right, 0))
                levels.setdefault((depth[number], how), []).append(number)

        plain = np.array(sorted(needed - depth.keys()))
        starts = np.array(list(self._entries.values()), int)
        owner = np.searchsorted(starts, plain[1:], side="right") - 1
        used, first = np.unique(owner, return_index=True)
        offsets = np.split(plain[1:] - starts[owner], first[1:]) if len(used) else []
        order = np.concatenate([plain, *(levels[level] for level in sorted(levels))])
        sorter = np.argsort(order)

        def place(numbers: Any) -> np.ndarray:
            return sorter[np.searchsorted(order, numbers, sorter=sorter)]

        steps: list[tuple[Any, ...]] = [
            (*(place([factors[n][side] for n in levels[level]]) for side in (0, 1)), level[1])
            for level in sorted(levels)
        ]
        final = place(wanted)

        def evaluate(algebra: Algebra, values: Sequence[Any]) -> Any:
            xp = algebra.xp
            picked = [xp.ravel(v)[at] for v, at in zip(values, offsets, strict=True)]
            table = xp.concatenate([algebra.one, *(x.astype(algebra.one.dtype) for x in picked)])
            for left, right, how in steps:
                table = xp.concatenate([table, algebra.combined(table[left], table[right], how)])
            return table[final]

        variables = list(self._entries)
        return [variables[i] for i in used], evaluate

    def expressions(self, wanted: np.ndarray, tape: Program, shapes: Sequence) -> list[bytes]:
        """Names for some coefficients that hold in any trace. `shapes` are the tape's inputs'."""
        variables, evaluate = self.evaluator(wanted)
        entries = Expressions().of(tape.only(variables), shapes)
        return evaluate(_NAMES, entries).tolist()

    def _product(self, left: int, right: int, how: int) -> int:
        if right == 0 or (left == 0 and how != OVER):
            return left + right
        number = self._products.setdefault((left, right, how), self.count)
        if number == self.count:
            self.count += 1
            self._note_depth(number, left, right)
        return number

    def _note_depth(self, number: int, left: int, right: int) -> None:
        """Stop a recursion whose products of each depth far outnumber the shallow ones."""
        depth = self._depths[number] = 1 + max(self._depths.get(x, 0) for x in (left, right))
        self._at_depth[depth] += 1
        if depth > _SHALLOW and self._at_depth[depth] > _BRANCHING * (self._at_depth[_SHALLOW] + 1):
            raise RecursionTooWide(
                "a recursion in the model multiplies its state by sampled values along many paths, "
                "so integrating it out would take exponential time"
            )


def _combined(left: Any, right: Any, how: int) -> Any:
    if how == GATE:
        return jnp.where(right == 0, 0.0, left)
    return left * right if how == TIMES else left / right


def _combined_name(left: bytes, right: bytes, how: int) -> bytes:
    return expression(b"%d" % how, left, right)


VALUES = Algebra(jnp, np.ones(1), _combined)
_NAMES = Algebra(np, np.array([b"one"], dtype=object), np.frompyfunc(_combined_name, 3, 1))
