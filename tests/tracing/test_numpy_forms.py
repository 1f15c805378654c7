"""Each NumPy form gives what JAX gives: the same values, shape and type."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.ad_util import add_jaxvals
from jax._src.lax.lax import empty2, one_minus_square
from jax.scipy import special

from ppl_inference.tracing import numpy_forms
from ppl_inference.tracing.program import evaluate, trace

rng = np.random.default_rng(0)
FLOATS = np.array([np.nan, -np.inf, -1e30, -2.5, -2, -1, -0.0, 0, 0.3, 1, 3, 300, 3e9, np.inf])
FLAGS = np.array([False, True])
WHOLE_TYPES = [np.int8, np.int32, np.int64, np.uint8, np.uint64]
CUBE, MATRIX = rng.normal(size=(2, 3, 4)), rng.normal(size=(4, 4)) + 3 * np.eye(4)
INDEX = np.array([2, 0, 0, -1, -4, -5, 4, 100, 3])
MODES = ["clip", "fill", "promise_in_bounds"]


def extremes(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, 100, limits.max]
    return np.array([v for v in values if v >= limits.min], dtype)


def pairs(values):
    return tuple(x.ravel() for x in np.meshgrid(values, values))


def table(x):
    return np.stack([x, np.roll(x, 1), np.roll(x, 3)])[:, ::-1]


INTEGERS = [extremes(dtype) for dtype in WHOLE_TYPES]
NUMBERS = [FLOATS, *INTEGERS]
BITS = [FLAGS, *INTEGERS]
CASES: dict[str, list] = {}


def case(name, function, *operands):
    CASES.setdefault(name, []).append((function, operands))


for name in [
    *["exp", "log", "log1p", "expm1", "sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "floor"],
    *["ceil", "logistic", "lgamma", "erf", "erfc", "atan", "is_finite", "digamma"],
]:
    case(name, getattr(lax, name), FLOATS)
for name, x in product(["neg", "sign", "square"], NUMBERS):
    case(name, getattr(lax, name), x)
for x in NUMBERS[:4]:
    case("abs", lax.abs, x)
for name, x in product(["add", "sub", "mul", "div", "rem", "max", "min"], NUMBERS):
    case(name, getattr(lax, name), *pairs(x))
    case(name, lambda x, name=name: getattr(lax, name)(x, x.dtype.type(100)), x)
for x in NUMBERS:
    case("add", lambda x: x + 100, x)
    case("mul", lambda x: x * 3, x)
    case("clamp", lambda a, b: lax.clamp(a, b[::-1], b), *pairs(x))
    for power in [0, 2, 3, 200] + [-1, -2] * (x is FLOATS):
        case("integer_pow", partial(lax.integer_pow_p.bind, y=power), x)
for name, x in product(["eq", "ne", "lt", "le", "gt", "ge", "max", "min"], [*NUMBERS, FLAGS]):
    case(name, getattr(lax, name), *pairs(x))
for x in BITS:
    case("not", lax.bitwise_not, x)
    for name in ["and", "or", "xor"]:
        case(name, getattr(lax, f"bitwise_{name}"), *pairs(x))
case("pow", lax.pow, *pairs(FLOATS))
case("pow", lax.pow, FLOATS, np.arange(-7, 7))
case("one_minus_square", one_minus_square, FLOATS)
case("log_ndtr", special.log_ndtr, FLOATS)
case("betaln", special.betaln, *pairs(np.array([np.nan, 1e-300, 1e-8, 0.3, 1, 3, 40, 300])))
case("betaln", special.betaln, np.array([[1e-8], [0.3], [1], [40]]), np.array([[1e9, 1e30]]))
case("platform_index", jnp.diagonal, MATRIX)
case(
    "empty2",
    lambda x: lax.select(x < np.inf, x, empty2(x.dtype, memory_space=jax.memory.Space.Device)),
    np.array(1.0),
)
for size in 0, 3, 40:
    case("call_hi_primitive", partial(jnp.nonzero, size=size), CUBE > 0)
case("add_any", add_jaxvals, *pairs(FLOATS))
case("stop_gradient", lax.stop_gradient, FLOATS)
case("select_n", lax.select_n, FLOATS > 0, FLOATS, -FLOATS)
case("select_n", lax.select_n, np.array(True), FLOATS, -FLOATS)
for count in [1, 2, 3]:
    case("select_n", lax.select_n, INDEX.astype(np.int32), *rng.normal(size=(count, 9)))
for x, dtype in product([*NUMBERS, FLAGS], [*WHOLE_TYPES, bool, np.float64]):
    case("convert_element_type", lambda x, dtype=dtype: x.astype(dtype), x)

TAME = [CUBE[0], table(FLOATS)[:, :-4], *map(table, INTEGERS)]
for axes in [(), (0,), (1,), (0, 1)]:
    for name, x in product(["reduce_sum", "reduce_prod", "reduce_max", "reduce_min"], TAME):
        case(name, partial(getattr(lax, name), axes=axes), x)
    for name, x in product(["reduce_and", "reduce_or"], BITS):
        case(name, partial(getattr(lax, name), axes=axes), table(x))
for name, dtype in product(["reduce_sum", "reduce_prod"], [float, np.int8]):
    case(name, partial(getattr(lax, name), axes=(0,)), np.zeros((0, 2), dtype))
for name, dtype in product(["reduce_and", "reduce_or"], [bool, np.int8]):
    case(name, partial(getattr(lax, name), axes=(0,)), np.zeros((0, 2), dtype))
for name, x, axis, reverse in product(["cumsum", "cumprod"], TAME[:4], [0, 1], FLAGS.tolist()):
    case(name, partial(getattr(lax, name), axis=axis, reverse=reverse), x)

for x in [CUBE, CUBE > 0, (CUBE * 50).astype(np.int8), CUBE[:, :0]]:
    a, b, c = x.shape
    for shape, axes in [
        ((a, b, 5, c), (0, 1, 3)),
        ((c, a, b), (1, 2, 0)),
        ((b, 2, a, c), (2, 0, 3)),
    ]:
        case("broadcast_in_dim", lambda x, s=shape, d=axes: lax.broadcast_in_dim(x, s, d), x)
    case("reshape", lambda x: lax.reshape(x, (x.size,)), x)
    case("reshape", lambda x: lax.reshape(x, x.shape, (2, 0, 1)), x)
    case("squeeze", lambda x: lax.squeeze(x[:1, :, :1], (0, 2)), x)
    case("transpose", lambda x: x.transpose(2, 0, 1), x)
    case("rev", lambda x: lax.rev(x, (0, 2)), x)
    case("slice", lambda x: lax.slice(x, (1, 0, 1), x.shape, (1, 2, 2)), x)
    case("tile", lambda x: lax.tile(x, (2, 1, 3)), x)
    case("split", lambda x: lax.split(x, (1, 0, 3), 2), x)
    case("unstack", lambda x: jnp.unstack(x, axis=2), x)
    case("stack", lambda x: jnp.stack([x, x[::-1]], -1), x)
    case("concatenate", lambda x: lax.concatenate([x, x[:1]], 0), x)
    for padding in [[(1, 2, 0), (0, 1, 2), (0, 0, 0)], [(-1, 1, 1), (1, 0, 0), (-2, -1, 2)]]:
        case("pad", lambda x, p=padding: lax.pad(x, x.dtype.type(3), p), x)
case("broadcast_in_dim", lambda x: lax.broadcast_in_dim(x, (4, 4), (1, 0)), MATRIX)
for dtype, axis in product([np.int8, np.uint8, np.float64], [0, 1]):
    case("iota", partial(lax.broadcasted_iota, dtype, (2, 300), axis))
for start in [-9, -1, 0, 1, 3, 9]:
    case("dynamic_slice", lambda x, i: lax.dynamic_slice(x, (i, i), (2, 3)), MATRIX, start)
    case(
        "dynamic_update_slice",
        lambda x, i: lax.dynamic_update_slice(x, -x[:2, :3], (i, i)),
        *(MATRIX, start),
    )

WINDOWS = lax.GatherDimensionNumbers((0, 2), (), (1, 0))
OVERLAPS = lax.ScatterDimensionNumbers((0,), (), (0,))
for mode, dtype in product(MODES, [np.int64, np.int8, np.uint8]):
    index = INDEX.astype(dtype)
    corners = np.stack([index, index[::-1]], -1)
    for x in [MATRIX, (MATRIX * 20).astype(np.int8), MATRIX > 0][: 3 if dtype is np.int64 else 1]:
        case("gather", lambda x, i, m=mode: x.at[:, i].get(mode=m), x, index)
        case("gather", lambda x, i, m=mode: x.at[i, i[::-1]].get(mode=m, fill_value=1), x, index)
        case("gather", lambda x, i, m=mode: lax.gather(x, i, WINDOWS, (2, 3), mode=m), x, corners)
        for name, verb in [("scatter", "set"), ("scatter-add", "add")][: 1 + (x.dtype != bool)]:

            def update(x, i, new, mode=mode, verb=verb):
                return getattr(x.at[i], verb)(new, mode=mode)

            new = np.resize(x[::-1], (9, 4))
            case(name, update, x, index, new)
            case(name, jax.vmap(update), x, np.resize(index, (4, 9)), new.T)
    along = partial(jnp.take_along_axis, axis=1, mode=mode)
    case("gather", along, MATRIX, np.resize(index, (4, 5)))
    case("gather", lambda x, i, m=mode: x.at[i].get(mode=m), MATRIX, index[:0])
    case(
        "gather",
        lambda x, i, m=mode: lax.gather(
            x, i, lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode=m
        ),
        *(np.arange(100.0), index[:, None]),
    )
    for name, scatter in [("scatter", lax.scatter), ("scatter-add", lax.scatter_add)]:
        function = partial(scatter, dimension_numbers=OVERLAPS, mode=mode)
        case(name, function, np.zeros(5), index[:, None], rng.normal(size=(3, 9)))

for subscripts in ["abc,abc->a", "abc,dbe->adce", "abc,cba->", "abc,def->abcdef", "abc,cdb->bad"]:
    other = CUBE.transpose({"cba": (2, 1, 0), "cdb": (2, 0, 1)}.get(subscripts[4:7], (0, 1, 2)))
    case("dot_general", partial(jnp.einsum, subscripts), CUBE, other)
case("dot_general", jnp.matmul, MATRIX[:, :0], MATRIX[:0])
case("dot_general", jnp.matmul, MATRIX, np.diag([np.nan, np.inf, 0, 1]))
for x, result in [
    *product([MATRIX > 0], [None, np.float64, np.int32]),
    *product([(MATRIX * 20).astype(np.int8)], [None, np.int32, np.float64]),
]:
    case("dot_general", partial(jnp.matmul, preferred_element_type=result), x, x)

for size in [4, 50]:  # LAPACK takes the large ones
    root = np.eye(size) + rng.normal(size=(2, size, size)) / size
    for matrices in [root @ root.mT, np.stack([root[0] @ root[0].T, -np.eye(size)]), root]:
        case("cholesky", partial(lax.linalg.cholesky, symmetrize_input=False), matrices)
    for flags in product(FLAGS.tolist(), repeat=4):
        options = dict(
            zip(["left_side", "lower", "transpose_a", "unit_diagonal"], flags, strict=True)
        )
        right = rng.normal(size=(2, size, 3) if flags[0] else (2, 3, size))
        case("triangular_solve", partial(lax.linalg.triangular_solve, **options), root, right)


def test_the_table_holds_every_form():
    tables = numpy_forms._ELEMENTWISE, numpy_forms._REDUCTIONS, numpy_forms._SHAPED
    others = {"mul", "dot_general", "gather", "scatter", "scatter-add", "call_hi_primitive"}
    assert set(CASES) == others.union(*tables)


@pytest.mark.parametrize("name", CASES)
def test_a_numpy_form_gives_what_jax_gives(name):
    functions, operands = zip(*CASES[name], strict=True)
    operands = jax.tree.map(np.array, operands)

    def together(operands):
        return [function(*given) for function, given in zip(functions, operands, strict=True)]

    own = [op for op in trace(together, operands)[0].ops if op.eqn.primitive.name == name]
    assert own
    assert all(op.numpy for op in own)
    with jax.enable_x64(True):
        wanted = jax.tree.leaves(jax.jit(together)(operands))
    found = jax.tree.leaves(evaluate(together, operands))
    for number, (got, want) in enumerate(zip(found, map(np.asarray, wanted), strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), number
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-14, err_msg=f"case {number}")
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"case {number}")


def test_sign_keeps_a_negative_zero():
    assert evaluate(lambda x: 1 / jnp.sign(x), np.array(-0.0)) == -np.inf
