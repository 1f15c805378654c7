"""Merging, discounting and compressing rows keep the density that they stand for."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from ppl_inference.rows.rows import RowBlock, Rows

COLUMNS = 5


def random_rows(rng, height, groups, varying):
    keys = np.sort(rng.choice(9, 4, replace=False)) if varying else np.arange(COLUMNS)
    matrix = rng.normal(size=(height, len(keys)))
    matrix = sparse.csr_array(matrix * (matrix > 0)) if rng.random() < 0.3 else matrix
    block = RowBlock(matrix, keys, rng.integers(groups, size=height))
    linear = rng.normal(size=groups * varying)
    return Rows((block,), rng.normal(), rng.uniform(0, 9, groups), height, linear)


def log_density(rows, monomials, scales):
    total = rows.log_norm + rows.linear @ scales[: len(rows.linear)] - rows.counts @ np.log(scales)
    for matrix, keys, group in rows.blocks:
        total -= np.sum((matrix @ monomials[keys] / scales[group]) ** 2) / 2
    return total


@given(
    heights=st.lists(st.integers(0, 90), min_size=1, max_size=6),
    groups=st.integers(1, 3),
    varying=st.booleans(),
    factor=st.floats(0, 1),
)
def test_the_density_is_the_product_of_its_parts(heights, groups, varying, factor):
    rng = np.random.default_rng(heights)
    parts = [random_rows(rng, height, groups, varying) for height in heights]
    at = rng.normal(size=9), rng.uniform(0.5, 2, groups)
    whole, wanted = reduce(Rows.merged, parts), sum(log_density(part, *at) for part in parts)
    assert log_density(whole, *at) == pytest.approx(wanted, abs=1e-9)
    assert log_density(whole.compressed(), *at) == pytest.approx(wanted, abs=1e-9)
    assert log_density(whole.discounted(factor), *at) == pytest.approx(factor * wanted, abs=1e-9)
    assert whole.height == sum(matrix.shape[0] for matrix in whole.matrices)


@pytest.mark.parametrize("varying", [False, True])
def test_a_long_stream_stays_short(varying):
    rng = np.random.default_rng(0)
    assert reduce(Rows.merged, (random_rows(rng, 20, 2, varying) for _ in range(200))).height < 110
