"""Keep a random walk sparse when it is written as the cumulative sum of its steps.

The steps are then read as the differences of the coordinates, so that their sums telescope. That
change of variables has a determinant of one.
"""

from math import prod

import numpy as np

from . import forms, primitives
from .forms import Form
from .primitives import Role
from .program import Program


def summed_axis(program: Program, variable: int) -> int | None:
    """The axis of a cumulative sum that an input reaches with all its entries scaled alike."""
    reached = {variable}
    for op in program.ops:
        if reached.isdisjoint(op.inputs):
            continue
        if (axis := primitives.running_axis(op.eqn)) is not None:
            return axis
        shapes = [
            (v in reached, x.aval.shape) for v, x in zip(op.inputs, op.eqn.invars, strict=True)
        ]
        whole = all(shape == op.eqn.outvars[0].aval.shape for own, shape in shapes if own)
        alike = all(own or prod(shape) == 1 for own, shape in shapes)
        scales = op.role in (Role.MULTIPLY, Role.DIVIDE) and alike
        shifts = op.role in (Role.ADD, Role.SUBTRACT, Role.NEGATE)
        if (whole and (scales or shifts)) or primitives.joins(op.eqn):
            reached.update(op.outputs)
    return None


def differences(form: Form, axis: int) -> Form:
    """Each entry less the one before it along an axis."""
    earlier = forms.moved(form, lambda array: np.roll(array, 1, axis))
    signs = -1.0 * (np.indices(form.shape)[axis] > 0)
    return forms.added(form, forms.scaled(earlier, signs, form.shape), form.shape)


def telescoped(form: Form, axis: int) -> tuple[Form, Form]:
    """The cumulative sums of the monomials that the next entry cancels, and the other monomials."""
    matrix, keys = forms.gathered(form.size, *forms.entries(form))
    columns, stride = matrix.tocsc(), prod(form.shape[axis + 1 :])
    pairs = np.flatnonzero(np.diff(columns.indptr) == 2)
    first = columns.indptr[pairs]
    rows, values = columns.indices[first], columns.data[first]
    cancel = (columns.indices[first + 1] == rows + stride) & (columns.data[first + 1] == -values)
    cancel &= np.unravel_index(rows, form.shape)[axis] < form.shape[axis] - 1
    sums = forms.gathered(form.size, rows[cancel], keys[pairs[cancel], 0], values[cancel])
    others = np.setdiff1d(np.arange(len(keys)), pairs[cancel])
    return Form(form.shape, (sums,)), Form(
        form.shape, (forms.Block(matrix[:, others], keys[others]),)
    )
