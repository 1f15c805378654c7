"""Every plan on every kind of system that it takes, by both of its kernels, against mpmath."""

from functools import cache

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import null_space

from ppl_inference.linalg import elimination
from ppl_inference.linalg.arrays import JAX, NUMPY
from ppl_inference.linalg.base import SingularError
from ppl_inference.linalg.cholesky import ByCholesky
from ppl_inference.linalg.choose import plan
from ppl_inference.linalg.qr import ByQR
from ppl_inference.linalg.sparse import BySparseLU
from ppl_inference.linalg.system import System
from ppl_inference.linalg.woodbury import ByWoodbury

PHI = np.array([[1.0, 1.0], [0.3, 2.0], [1.7, 0.4]])  # two columns of (1, prior, data weights)


def groups(rng, rows, count):
    return np.eye(count)[rng.integers(count, size=rows)]


def lanes(rng):
    return np.eye(36), np.kron(rng.normal(size=(15, 12)), np.eye(3))


PROBLEMS = {  # the design of the prior's rows, and that of the data's
    "tall": lambda rng: (np.eye(5), rng.normal(size=(40, 5))),
    "wide": lambda rng: (np.diag(rng.uniform(0.5, 2, 24)), rng.normal(size=(4, 24))),
    "wide, one column in large units": lambda rng: (
        np.eye(24),
        rng.normal(size=(4, 24)) * np.where(np.arange(24) == 9, 1e13, 1),
    ),
    "unlike units": lambda rng: (
        np.diag(unit := 10.0 ** np.arange(-9, 9, 3)),
        rng.normal(size=(20, 6)) * unit,
    ),
    "crossed": lambda rng: (np.eye(26), np.hstack([groups(rng, 40, 20), groups(rng, 40, 6)])),
    "outputs": lanes,
    "random walk": lambda rng: (np.eye(24) - np.eye(24, k=-1), np.eye(24)[::3]),
    "flat": lambda rng: (np.zeros((0, 6)), rng.normal(size=(30, 6))),
    "zero sum": lambda rng: (np.diff(np.eye(14), axis=0), np.eye(14)[:3]),
    "collinear": lambda rng: (1e-9 * np.eye(7), np.vander(np.linspace(3, 4, 30), 7)),
}
NO_ROW_OF_ITS_OWN = {"random walk", "flat", "zero sum"}
GRID = [
    pytest.param(kind, name, id=f"{kind.__name__}-{name}")
    for kind in (ByQR, ByWoodbury, ByCholesky, BySparseLU)
    for name in PROBLEMS
    if (name != "zero sum" or kind is BySparseLU)
    and (name != "collinear" or kind is ByQR)  # the others hand it over: see below
    and (name not in NO_ROW_OF_ITS_OWN or kind is not ByWoodbury)
]


@cache
def problem(name):
    """The system in which φ[1] weighs the prior's rows and φ[2] the data's, and those rows."""
    rng = np.random.default_rng(0)
    blocks = [np.column_stack([a, rng.normal(size=len(a))]) for a in PROBLEMS[name](rng)]
    size = blocks[0].shape[1] - 1
    if "large units" in name:
        blocks[0][9, -1] = 0.0  # a prior mean so far off would cost digits: see below
    monomials = np.repeat([1, 2], size + 1), np.tile(np.arange(size + 1), 2)
    matrix = sparse.block_diag(list(map(sparse.csr_array, blocks)), "csr")
    matrix.eliminate_zeros()
    shapes = [(12, 3) if name == "outputs" else (size,)]
    zero_sum = np.arange(size) // 7 if name == "zero sum" else None
    return System([matrix], shapes, zero_sum, 0, monomials), blocks


def constant(name):
    system, (prior, data) = problem(name)
    return System([PHI[1, 0] * prior, PHI[2, 0] * data], system.shapes, system.zero_sum, 1)


@cache
def truth(name, column):
    """The mean, the covariance, the log determinant and the least sum of squares, at 60 digits."""
    system, (prior, data) = problem(name)
    rows, basis = np.vstack([PHI[1, column] * prior, PHI[2, column] * data]), np.eye(system.size)
    if system.zero_sum is not None:
        basis = null_space(np.eye(2)[system.zero_sum].T)
    with mp.workdps(60):
        a, b = mp.matrix((rows[:, :-1] @ basis).tolist()), mp.matrix(rows[:, -1].tolist())
        cov = (a.T * a) ** -1
        mean = -cov * (a.T * b)
        log_det, squares = float(mp.log(mp.det(a.T * a))), float(mp.norm(a * mean + b) ** 2)
        mean, cov = (np.array(x.tolist(), float) for x in (mean, cov))
    return basis @ mean[:, 0], basis @ cov @ basis.T, log_det, squares


def tolerance(name):
    """The collinear design has a condition number near 10⁹, and QR loses as many digits."""
    return 1e-6 if name == "collinear" else 1e-10


def assert_distributed(draws, mean, cov):
    sd = np.sqrt(np.diag(cov))
    scaled, error = (draws - mean) / sd, len(draws) ** -0.5
    assert abs(scaled.mean(0)).max() < 4.5 * error
    assert abs(scaled.T @ scaled / len(draws) - cov / np.outer(sd, sd)).max() < 6 * error


def assert_factored(factor, name):
    mean, cov, log_det, _ = truth(name, 0)
    sd, limit = np.sqrt(np.diag(cov)), tolerance(name)
    assert abs((factor.mean[:, 0] - mean) / sd).max() < limit
    assert factor.log_det == pytest.approx(log_det, abs=limit)
    for scaled in (np.diag(1 / sd), sparse.diags_array(1 / sd, format="csr")):
        assert abs(factor.cov(scaled) - cov / np.outer(sd, sd)).max() < limit
        assert abs(factor.variance(scaled) - 1).max() < limit
    assert_distributed(factor.noise(np.random.default_rng(1), 4000), 0, cov)


@pytest.mark.parametrize(("kind", "name"), GRID)
def test_the_factor_at_one_point(kind, name):
    assert_factored(kind(problem(name)[0]).factor(PHI[:, 0]), name)


@pytest.mark.parametrize(("kind", "name"), GRID)
def test_the_integral_at_several_points(kind, name):
    found = kind(problem(name)[0])
    wanted = pytest.approx([sum(truth(name, k)[2:]) for k in (0, 1)], abs=10 * tolerance(name))
    assert found.integrate(NUMPY, PHI, None)[0] == wanted
    if found.differentiable:
        with jax.enable_x64(True):
            assert np.asarray(jax.jit(lambda p: found.integrate(JAX, p, None)[0])(PHI)) == wanted
    many = np.repeat(PHI[:, :1], 4000 if found.differentiable else 100, axis=1)
    draws = found.integrate(NUMPY, many, np.random.default_rng(1))[1]
    assert_distributed(draws.T, *truth(name, 0)[:2])


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_chosen_plan_of_a_constant_system(name):
    factor = plan(constant(name)).factor()
    assert_factored(factor, name)
    expected = {"wide": "Woodbury", "random walk": "Woodbury", "zero sum": "sparse"}
    assert (expected | {"outputs": "for 3 outputs"}).get(name.split(",")[0], "QR") in factor.name


def test_the_normal_equations_hand_ill_conditioned_rows_to_qr():
    assert ByCholesky(problem("collinear")[0]).loses_digits(PHI[:, 0])
    assert not ByCholesky(problem("unlike units")[0]).loses_digits(PHI[:, 0])
    assert_factored(BySparseLU(constant("collinear")).factor(), "collinear")


@pytest.mark.parametrize("kind", [ByQR, BySparseLU])
def test_a_repeated_column_is_singular_in_its_own_direction(kind):
    rows = np.random.default_rng(0).normal(size=(12, 4))[:, [0, 1, 2, 1, 3]]
    with pytest.raises(SingularError) as caught:
        kind(System([rows], [(4,)])).factor()
    direction = caught.value.direction
    np.testing.assert_allclose(direction / direction[3], [0, -1, 0, 1], atol=1e-9)


def test_woodbury_refuses_a_prior_mean_beside_which_the_data_are_rounding_error():
    rows = np.array([[1e16, 1.0, 2.0, 0.5]])
    with pytest.raises(SingularError) as caught:
        ByWoodbury(System([np.c_[np.eye(3), np.ones(3)], rows], [(3,)], None, 1)).factor()
    assert caught.value.direction.argmax() == 0


def test_entries_with_equal_hashes_are_not_taken_for_equal(monkeypatch):
    monkeypatch.setattr(elimination, "_MIXER", np.uint64(0))
    energy = ByCholesky(problem("crossed")[0]).integrate(NUMPY, PHI, None)[0]
    assert energy[0] == pytest.approx(sum(truth("crossed", 0)[2:]), abs=1e-9)
