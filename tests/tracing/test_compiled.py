import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from ppl_inference.tracing import compiled


def by_callback(X):
    result = jax.ShapeDtypeStruct((), np.float64)
    return lambda w: jax.pure_callback(lambda w: np.float64(X.sum()), result, w)


@pytest.mark.parametrize(
    "build",
    [lambda X: lambda w: (X @ w).sum(), lambda X: jax.jit(lambda w: (X @ w).sum()), by_callback],
    ids=["closure", "inner jit", "callback"],
)
def test_new_data_give_the_new_answer(build):
    for seed in range(3):
        X = np.random.default_rng(seed).random((500, 3))
        total = compiled.compile_with_data(build(X), np.ones(3))(np.ones(3))
        assert total == pytest.approx(X.sum(), rel=1e-12 if build is not by_callback else 1e-6)


def test_data_of_one_shape_compile_once_and_are_not_kept():
    def use(seed):
        X = np.random.default_rng(seed).random((77, 3))
        compiled.compile_with_data(lambda w: X @ w, np.ones(3))
        return weakref.ref(X)

    before = compiled._cached.cache_info().misses
    kept = [use(seed) for seed in range(4)]
    gc.collect()
    assert compiled._cached.cache_info().misses == before + 1
    assert all(data() is None for data in kept)


def test_batched_factorisations_run_on_many_threads():
    stack = np.eye(40) * np.arange(1, 201)[:, None, None]
    function = compiled.compile_with_data(lambda s: jax.numpy.linalg.cholesky(s * stack).sum(), 1.0)
    with ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(function, [4.0] * 200, timeout=60))
    np.testing.assert_allclose(totals, 80 * np.sqrt(np.arange(1, 201)).sum(), rtol=1e-12)
