"""A special function in one step keeps its values and slopes, however it is called."""

import jax
import numpy as np
import pytest
from jax.scipy.special import betaln, log_ndtr
from scipy import special

from ppl_inference.tracing.program import evaluate, trace

A, B = np.random.default_rng(0).gamma(2, size=(2, 3, 3))


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (jax.vmap(betaln, (0, 1)), special.betaln(A, B.T)),
        (lambda a, b: jax.vmap(betaln)(a[0], b), special.betaln(A[0][:, None], B)),
        (
            lambda a, b: jax.vmap(jax.vmap(betaln, (None, 0)), (0, None))(a[0], b[0]),
            special.betaln(A[0][:, None], B[0]),
        ),
        (lambda a, _: jax.vmap(log_ndtr, 1)(a), special.log_ndtr(A.T)),
        (
            jax.grad(lambda a, _: log_ndtr(a).sum()),
            np.exp(-(A**2) / 2) / special.ndtr(A) / np.sqrt(2 * np.pi),
        ),
    ],
)
def test_a_transformed_call_is_not_taken_for_the_plain_one(function, wanted):
    np.testing.assert_allclose(evaluate(function, A, B), wanted, rtol=1e-11)


def test_the_slopes_are_those_of_jax():
    def total(a, b):
        return (betaln(a, b[0, 0]) + log_ndtr(-9 * b)).sum()

    program = trace(total, A, B)[0]
    assert len(program.ops) < 20
    found = evaluate(jax.grad(lambda a, b: program.traced(a, b)[0], (0, 1)), A, B)
    np.testing.assert_allclose(found, evaluate(jax.grad(total, (0, 1)), A, B), rtol=1e-10)
    batch = evaluate(jax.vmap(program.traced), np.stack([A, B]), np.stack([B, A]))[0]
    np.testing.assert_allclose(batch, [evaluate(total, A, B), evaluate(total, B, A)], rtol=1e-11)
