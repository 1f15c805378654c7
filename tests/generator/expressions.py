"""Means, coefficients and scales. Each operation takes the choices `c` and a vector `v`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special

LONGEST = 8  # entries of a vector, which keeps the models cheap


def mean(c, *shape):
    """An array that is affine in the Gaussian sites so far, unless it is bent."""
    if not c.gaussian:
        return numbers(c, *shape)
    v = c.among(c.gaussian[-1], *c.gaussian)
    for _ in range(c.integer(0, 2)):
        v = linear(c, v)
    if c.maybe("bent", 0.03):
        v = jnp.ravel(c.named(NONLINEAR)(c, v))
    if c.chance(0.3):
        other = c.fitted(c.among(*c.gaussian), v.size)
        v = v * other if c.maybe("bent by a product", 0.05) else c.named(PAIRS)(c, v, other)
    return c.fitted(v, *shape)


def linear(c, v):
    v = jnp.ravel(c.named(LINEAR)(c, v))
    return v[:LONGEST] if v.size > LONGEST else v


def numbers(c, *shape):
    """An array that is free of the Gaussian sites: data, or a function of the other sites."""
    if c.depth or not c.chance(0.6 if c.real else 0.15):
        return c.data(*shape)
    c.depth += 1
    v = c.among(*c.real) if c.real else jnp.asarray(c.data(3))
    if c.chance(0.35):
        v = linear(c, v)
    if c.chance(0.5):
        v = jnp.ravel(c.named(NONLINEAR)(c, v))
    c.depth -= 1
    v = c.fitted(v, *shape)
    return v * c.data(*shape) if c.chance(0.5) else v


def scale(c, *shape):
    """Positive values that broadcast to a shape."""
    shape = shape if c.chance(0.5) else ()
    if c.variance is not None:
        table = NOT_CONJUGATE if c.maybe("bent noise", 0.04) else CONJUGATE
        return c.named(table)(c, c.variance, shape)
    if c.positive and c.chance(0.6):
        return c.named(SCALES)(c, c.fitted(c.among(*c.positive), *shape), shape)
    return c.weights(*shape)


def _matrix(c, v):
    """The outer product of `v` with two numbers."""
    return v[:, None] * numbers(c, 2) + c.data(v.size, 2)


def _square(c, size):
    return c.data(size, size) / size + np.eye(size)


def _rules():
    @jax.custom_jvp
    def tripled(x):
        return 3 * x

    @jax.custom_vjp
    def sine(x):
        return lax.stop_gradient(jnp.sin(x))

    tripled.defjvp(lambda x, t: (3 * x[0], 3 * t[0]))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    return tripled, sine


_tripled, _sine = _rules()


def _recurrence(c, v):
    rate, first = jnp.tanh(numbers(c)), c.among(0.0, v[0])
    options = {"reverse": c.chance(0.5), "unroll": c.among(1, 2)}
    last, steps = lax.scan(lambda s, x: (rate * s + x, s - x), first, v, **options)
    return jnp.append(steps, last)


def _nested_scan(c, v):
    def outer(total, row):
        return lax.scan(lambda s, x: (s / 2 + x, s), total, row, reverse=backwards)

    backwards = c.chance(0.5)
    return lax.scan(outer, 0.5, _matrix(c, v))[1]


def _delay_line(c, v):
    """The carry reaches the output only after two steps, and counts the steps."""

    def step(carry, x):
        t, near, far = carry
        return (t + 1, x, near), far + v[t]

    return lax.scan(step, (0, numbers(c) + 0.0, 1.0), v)[1]


def _scan_of_indices(c, v):
    """One scan gives both coefficients and indices."""
    rate = jnp.tanh(numbers(c))
    _, (powers, index) = lax.scan(lambda s, i: (s * rate, (s, -i)), 1.0, np.arange(v.size))
    return v[index] * powers


def _empty_scan(c, v):
    last, steps = lax.scan(lambda s, x: (s * x, s), v, jnp.zeros(0))
    return jnp.concatenate([last, steps.ravel()])


def _branch_in_scan(c, v):
    def step(s, given):
        x, flag = given
        return lax.cond(flag, lambda: (s / 2 + x, x), lambda: (s, -s))

    return lax.scan(step, 0.0, (v, c.flags(v.size)))[1]


def _loop(c, v):
    matrix = _square(c, v.size)
    return lax.fori_loop(0, c.integer(0, 3), lambda i, s: (matrix @ s).at[i % v.size].add(1.0), v)


def _update(c, v):
    index = c.index(v.size, 3, outside=c.among(0, 2))
    place = c.among(v, jnp.asarray(numbers(c, v.size))).at[index]
    new = c.fitted(c.among(v, v, numbers(c, 3)), 3)
    return c.among(place.set, place.add)(new, mode=c.among(None, "clip", "drop")) + v


def _take(c, v):
    index = c.index(v.size, 4, outside=2)
    if c.chance(0.3):
        return jnp.take(v, index, mode=c.among("clip", "wrap"))
    return v.at[index].get(mode="fill", fill_value=c.among(0.0, 1.5))


def _undefined_elsewhere(c, v):
    gap = numbers(c, v.size) + c.data(v.size)
    return jnp.where(gap > 0, v * c.among(jnp.sqrt, jnp.log)(gap), c.among(v, 0.5))


def _infinite_elsewhere(c, v):
    x = c.weights(v.size) * c.flags(v.size)
    return jnp.where(x > 1 + jnp.tanh(numbers(c)) / 2, v / x, v)


def _triangular_solve(c, v):
    options = {"lower": c.chance(0.5), "trans": c.integer(0, 1), "unit_diagonal": c.chance(0.3)}
    return linalg.solve_triangular(_square(c, v.size), c.among(v, _matrix(c, v)), **options)


LINEAR = {
    "negate": lambda c, v: numbers(c, v.size) - v,
    "multiply": lambda c, v: v * numbers(c, *c.among((), (v.size,))) + 1,
    "shrink": lambda c, v: v - numbers(c) * v,
    "divide": lambda c, v: v / (1 + numbers(c, *c.among((), (v.size,))) ** 2),
    "matrix": lambda c, v: numbers(c, 4, v.size) @ v,
    "row times matrix": lambda c, v: v @ numbers(c, v.size, 3),
    "matrices": lambda c, v: numbers(c, 2, v.size) @ _matrix(c, v) @ numbers(c, 2, 2),
    "batched product": lambda c, v: jnp.einsum(
        "ib,bij->jb", _matrix(c, v), numbers(c, 2, v.size, 2)
    ),
    "product and sum": lambda c, v: (numbers(c, 3, v.size) * v).sum(c.among(0, 1, None)),
    "boolean matrix": lambda c, v: c.flags(3, v.size) @ v,
    "counts": lambda c, v: (
        jnp.matmul(c.flags(3, 3), c.flags(3, v.size), preferred_element_type=float) @ v
    ),
    "kron": lambda c, v: jnp.kron(numbers(c, 2), v),
    "centre": lambda c, v: v - v.mean() / 2,
    "index": lambda c, v: v[c.index(v.size, 5)],
    "one index": lambda c, v: v[c.index(v.size).item()],
    "narrow index": lambda c, v: jnp.take(v, (c.index(v.size, 4) % v.size).astype(np.uint8)),
    "index pairs": lambda c, v: _matrix(c, v)[c.index(v.size, 2, 1), c.index(2, 3)],
    "index rows": lambda c, v: _matrix(c, v)[c.index(v.size, 3), None, ::-1],
    "boolean index": lambda c, v: v[c.flags(v.size) | (np.arange(v.size) == 0)],
    "computed index": lambda c, v: v[jnp.argsort(c.data(v.size)) // 2],
    "along an axis": lambda c, v: jnp.take_along_axis(_matrix(c, v), c.index(2, v.size, 1), 1),
    "take": _take,
    "update": _update,
    "update a slice": lambda c, v: _matrix(c, v).at[::2, 1].set(v[0]),
    "segments": lambda c, v: jax.ops.segment_sum(v, c.index(3, v.size, outside=1), 3) + v[0],
    "window": lambda c, v: lax.dynamic_slice(v, (c.index(v.size),), ((v.size + 1) // 2,)),
    "update a window": lambda c, v: lax.dynamic_update_slice(v, -v[:2], (c.index(v.size + 2),)),
    "stride": lambda c, v: v[:: c.among(-2, -1, 2)],
    "roll": lambda c, v: jnp.roll(v, c.integer(-3, 3)),
    "repeat": lambda c, v: c.among(jnp.repeat, jnp.tile)(v, 2),
    "pad": lambda c, v: jnp.pad(v, (1, 2), c.among("constant", "edge", "wrap", "reflect")),
    "pad between": lambda c, v: lax.pad(v, c.among(v[0], numbers(c)), [(-1, 2, 1)]),
    "join": lambda c, v: jnp.concatenate([numbers(c, 1), v[:0], v]),
    "split": lambda c, v: sum(jnp.unstack(jnp.stack(jnp.split(_matrix(c, v), 2, 1)))),
    "column order": lambda c, v: _matrix(c, v).reshape(2, -1, order="F"),
    "transposing reshape": lambda c, v: lax.reshape(_matrix(c, v), (v.size, 2), (1, 0)),
    "transposing broadcast": lambda c, v: lax.broadcast_in_dim(
        c.fitted(v, 2, 2) * c.data(2, 2), (2, 1, 2), (2, 0)
    ),
    "triangle": lambda c, v: jnp.tril(jnp.diag(v) + v).sum(1),
    "trace": lambda c, v: jnp.trace(jnp.outer(v, numbers(c, v.size))) + v,
    "difference": lambda c, v: jnp.diff(v, prepend=0.5),
    "cumsum": lambda c, v: lax.cumsum(_matrix(c, v), c.integer(0, 1), c.chance(0.5)),
    "convolve": lambda c, v: jnp.convolve(v, c.data(2), c.among("full", "same", "valid")),
    "moving sum": lambda c, v: lax.reduce_window(v, 0.0, lax.add, (2,), (1,), "SAME"),
    "solve": lambda c, v: jnp.linalg.solve(_square(c, v.size), v),
    "Cholesky solve": lambda c, v: linalg.solve(c.covariance(v.size), v, assume_a="pos"),
    "triangular solve": _triangular_solve,
    "interpolate": lambda c, v: jnp.interp(c.data(3), np.sort(c.data(3)), c.fitted(v, 3)),
    "polynomial": lambda c, v: jnp.polyval(v[:3], jnp.tanh(numbers(c, 3)), unroll=1),
    "where": lambda c, v: jnp.where(numbers(c, v.size) > 0, v, numbers(c, v.size) - v),
    "undefined elsewhere": _undefined_elsewhere,
    "infinite elsewhere": _infinite_elsewhere,
    "three cases": lambda c, v: lax.select_n(
        jnp.digitize(numbers(c, v.size), np.array([-0.3, 0.4])), v, -v, v + 1
    ),
    "cond": lambda c, v: lax.cond(c.flags(), lambda x: x[::-1], lambda x: 1 - x, v),
    "switch": lambda c, v: lax.switch(c.index(3), [jnp.negative, jnp.cumsum, jnp.flip], v),
    "jit": lambda c, v: c.among(jax.jit, jax.checkpoint)(lambda x, k: x * k)(v, numbers(c)),
    "vmap": lambda c, v: jax.vmap(lambda i, k: v[i] * k)(c.index(v.size, 3), numbers(c, 3)),
    "map": lambda c, v: lax.map(lambda row: row @ v, numbers(c, 3, v.size)),
    "linear custom rule": lambda c, v: _tripled(v) / 2,
    "recurrence": _recurrence,
    "nested scan": _nested_scan,
    "delay line": _delay_line,
    "scan of indices": _scan_of_indices,
    "empty scan": _empty_scan,
    "branch in scan": _branch_in_scan,
    "fori_loop": _loop,
    "associative scan": lambda c, v: lax.associative_scan(jnp.add, v, reverse=c.chance(0.5)),
}
PAIRS = {
    "add": lambda c, u, v: u + v,
    "subtract": lambda c, u, v: u - v / 2,
    "splice": lambda c, u, v: jnp.concatenate([u[:2], v]),
    "either": lambda c, u, v: jnp.where(numbers(c, u.size) > 0, u, v),
}
NONLINEAR = {
    "tanh": lambda c, v: jnp.tanh(v),
    "exp": lambda c, v: jnp.exp(jnp.cos(v)),
    "relu": lambda c, v: jax.nn.relu(v),
    "softplus": lambda c, v: jax.nn.softplus(v),
    "softmax": lambda c, v: jax.nn.softmax(v),
    "probit": lambda c, v: special.ndtr(v),
    "lgamma": lambda c, v: special.gammaln(1 + jax.nn.sigmoid(v)),
    "wide clip": lambda c, v: jnp.clip(v, -50, 50),
    "abs": lambda c, v: jnp.abs(v + 0.1) ** 0.5,
    "floor": lambda c, v: jnp.floor(v + 0.123),
    "remainder": lambda c, v: (v + 0.123) % 0.7,
    "integer division": lambda c, v: ((v * 3 + 0.123).astype(int) // 2 % 3) * 1.0,
    "overflow": lambda c, v: ((jnp.tanh(v) * 99.5).astype(np.int8) * 3 + 100) / 128.0,
    "bits": lambda c, v: v * lax.reduce_or(jnp.asarray(c.index(3, 2) + 3), [0]) / 4,
    "square": lambda c, v: v**2 / (1 + v @ v),
    "reciprocal": lambda c, v: 1 / (2 + jnp.sin(v)),
    "largest": lambda c, v: v.max() - v,
    "sort": lambda c, v: jnp.sort(v),
    "cumprod": lambda c, v: jnp.cumprod(jnp.cos(v)),
    "look up": lambda c, v: jnp.asarray(c.data(2))[(v > 0.1).astype(int)],
    "apply at": lambda c, v: v.at[0].apply(jnp.sin),
    "multiply at": lambda c, v: v.at[0].multiply(jnp.cos(v[-1]), unique_indices=True),
    "root where positive": lambda c, v: jnp.where(v > 0.1, jnp.sqrt(v - 0.1), v),
    "branch on a value": lambda c, v: lax.cond(v[0] > 0.1, jnp.sin, jnp.negative, v),
    "nonlinear scan": lambda c, v: lax.scan(lambda s, x: (jnp.tanh(s) + x, s), 0.3, v)[1] + v,
    "nonlinear custom rule": lambda c, v: _sine(v),
    "solve with it": lambda c, v: jnp.linalg.solve(
        c.covariance(v.size) + jnp.diag(v**2), c.data(v.size)
    ),
    "two steps of CG": lambda c, v: jax.scipy.sparse.linalg.cg(
        c.covariance(3), c.fitted(v, 3) + 1, maxiter=2
    )[0],
}
SCALES = {
    "a site for a scale": lambda c, s, shape: s,
    "a multiple": lambda c, s, shape: s * c.weights(*shape),
    "a quotient": lambda c, s, shape: c.weights(*shape) / jnp.sqrt(s),
    "two negatives": lambda c, s, shape: -c.weights(*shape) * jnp.log(s / (1 + s)),
    "added variances": lambda c, s, shape: jnp.sqrt(s**2 + c.weights(*shape)),
    "a sum": lambda c, s, shape: s + c.weights(*shape),
    "some known": lambda c, s, shape: jnp.where(c.flags(*shape), s, 0.8),
    "a regression": lambda c, s, shape: jnp.exp(jnp.tanh(numbers(c, *shape))) * s,
}
CONJUGATE = {
    "root": lambda c, v, shape: jnp.sqrt(v) * c.weights(*shape),
    "root of a multiple": lambda c, v, shape: (v * c.weights(*shape)) ** 0.5,
    "precision": lambda c, v, shape: lax.rsqrt(c.weights(*shape) / v),
    "sum of variances": lambda c, v, shape: jnp.sqrt((v * c.weights(2, *shape)).sum(0)),
    "choice of roots": lambda c, v, shape: jnp.where(c.flags(*shape), v**0.5, 2 * v / v**0.5),
    "filled with zero": lambda c, v, shape: _filled(c, v, shape, 0.0) + jnp.sqrt(v),
}
NOT_CONJUGATE = {
    "filled with one": lambda c, v, shape: _filled(c, v, shape, 1.0),
    "jitter": lambda c, v, shape: jnp.sqrt(v + 1e-3),
    "the variance itself": lambda c, v, shape: v,
    "known": lambda c, v, shape: c.weights(*shape),
    "padded": lambda c, v, shape: c.fitted(
        jnp.pad(jnp.sqrt(v)[None], 1, constant_values=1), *shape
    ),
}


def _filled(c, variance, shape, fill):
    roots = jnp.sqrt(variance) * c.weights(2)
    return jnp.take(roots, c.index(2, *shape, outside=2), mode="fill", fill_value=fill)
