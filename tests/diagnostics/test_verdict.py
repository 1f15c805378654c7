import numpy as np
import pytest
from diagnostics.cases import autoregressive
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_inference.diagnostics.verdict import judge

SIZE = 6
COV = 0.5 ** np.abs(np.subtract.outer(np.arange(SIZE), np.arange(SIZE)))


def verdict(rng, change=lambda x: x, cov=COV, **chain_options):
    reference = rng.normal(size=(4, 3000, SIZE)) @ np.linalg.cholesky(COV).T
    draws = autoregressive(rng, SIZE, **chain_options) @ np.linalg.cholesky(cov).T
    return judge(change(draws), reference, mean=np.zeros(SIZE), sd=np.ones(SIZE))


def test_right_chains_agree():
    rng = np.random.default_rng(0)
    verdicts = [verdict(rng).verdict for _ in range(200)]
    assert verdicts.count("disagree") <= 2
    assert verdicts.count("agree") >= 196


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"change": lambda x: x + 0.2 * np.eye(SIZE)[2]}, "mean of x[2]"),
        ({"change": lambda x: x * (1 + 0.15 * np.eye(SIZE)[4])}, "sd of x[4]"),
        ({"change": lambda x: x * (1 - 0.15 * np.eye(SIZE)[4])}, "sd of x[4]"),
        ({"cov": np.eye(SIZE)}, "correlation"),
        ({"cov": COV - 0.2 * np.fliplr(np.diag([1.0, 0, 0, 0, 0, 1]))}, "x[0] and x[5]"),
    ],
)
def test_faults_are_caught_and_named(fault, words):
    rng = np.random.default_rng(1)
    checks = [verdict(rng, **fault) for _ in range(40)]
    assert sum(c.verdict == "disagree" and words in c.reason for c in checks) >= 38


def test_a_wrong_shape_with_right_moments_is_caught():
    rng = np.random.default_rng(2)
    uniform = rng.uniform(-np.sqrt(3), np.sqrt(3), size=(4, 1000, 1))
    assert judge(uniform, rng.normal(size=(4, 3000, 1)), mean=[0], sd=[1]).verdict == "disagree"


def test_the_stated_mean_is_tested_and_not_only_the_draws():
    rng = np.random.default_rng(3)
    draws, reference = rng.normal(size=(2, 4, 1000, 1))
    assert judge(draws, reference, mean=[0.3], sd=[1]).verdict == "disagree"


@pytest.mark.parametrize("options", [{"shape": (4, 50)}, {"shape": (1, 3)}, {"rho": 0.97}])
def test_short_chains_are_inconclusive_and_still_show_the_discrepancy(options):
    check = verdict(np.random.default_rng(4), lambda x: x + 50 * np.eye(SIZE)[1], **options)
    assert check.verdict == "inconclusive"
    assert "too few effective draws" in check.reason
    assert "x[1]" in check.reason.split("Largest discrepancy")[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[[0, 0, 0, 0]],
        lambda x: x[[0, 1, 2, 2]],
        lambda x: np.tile(x[:, :500], (1, 2, 1)),
    ],
)
def test_duplicated_chains_are_inconclusive(change):
    check = verdict(np.random.default_rng(5), change, rho=0.0)
    assert (check.verdict, "duplicates" in check.reason) == ("inconclusive", True)


def test_draws_cannot_vouch_for_themselves():
    draws = np.random.default_rng(6).normal(size=(4, 1000, 2))
    assert judge(draws, draws).verdict == "inconclusive"


def test_a_stuck_parameter_is_inconclusive():
    check = verdict(np.random.default_rng(7), lambda x: x * (1 - np.eye(SIZE)[0]))
    assert check.verdict == "inconclusive"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_sum_of_zero_and_constants_are_checked(dtype):
    rng = np.random.default_rng(8)

    def draw(n, centring=1.0, constant=1.0):
        x = rng.normal(size=(4, n, 4))
        return np.dstack([x - centring * x.mean(-1, keepdims=True), np.full((4, n), constant)])

    assert judge(draw(1000).astype(dtype), draw(3000)).verdict == "agree"
    assert judge(draw(1000, centring=0.99).astype(dtype), draw(3000)).verdict == "disagree"
    assert judge(draw(1000, constant=1.01).astype(dtype), draw(3000)).verdict == "disagree"


@pytest.mark.parametrize("df", [1.5, 3, 6])
def test_student_t_raises_no_false_alarm_and_keeps_its_power(df):
    rng = np.random.default_rng(9)
    moments = {"mean": np.zeros(3), "sd": np.full(3, np.sqrt(df / (df - 2)) if df > 2 else np.inf)}

    def draw(n):
        return rng.normal(size=(4, n, 3)) / np.sqrt(rng.chisquare(df, size=(4, n, 1)) / df)

    right = [judge(draw(1000), draw(4000), **moments).verdict for _ in range(40)]
    assert "disagree" not in right
    assert right.count("agree") >= 38
    assert judge(1.25 * draw(1000), draw(4000), **moments).verdict == "disagree"


def test_error_in_a_sampled_reference_is_allowed_for():
    rng = np.random.default_rng(10)
    for _ in range(30):
        long, short = rng.normal(size=(4, 10000, 3)), autoregressive(rng, 3, rho=0.6)
        assert judge(long, short).verdict != "disagree"


def test_one_fault_among_many_parameters_is_found():
    rng = np.random.default_rng(11)
    draws, reference = rng.normal(size=(4, 1000, 300)), rng.normal(size=(4, 1500, 300))
    moments = {"mean": np.zeros(300), "sd": np.ones(300)}
    assert judge(draws, reference, **moments).verdict == "agree"
    draws[..., 299] = 0.3 * draws[..., 0] + np.sqrt(0.91) * draws[..., 299]
    assert "x[0] and x[299]" in judge(draws, reference, **moments).reason


def test_divergences_excuse_a_small_difference_but_not_a_gross_one():
    rng = np.random.default_rng(12)
    draws, reference = rng.normal(size=(2, 4, 1000, 1))
    assert judge(draws + 0.3, reference, divergences=9).verdict == "inconclusive"
    assert judge(draws + 3.0, reference, divergences=9).verdict == "disagree"


@settings(max_examples=15)
@given(st.integers(-9, 9), st.floats(-1e6, 1e6), st.sampled_from([0.0, 0.3]))
def test_units_and_origin_change_nothing(power, origin, shift):
    rng = np.random.default_rng(13)
    draws, reference = rng.normal(size=(4, 1000, 2)) + shift, rng.normal(size=(4, 2000, 2))
    unit = np.array([10.0**power, 1.0])
    plain, moved = (
        judge(draws, reference),
        judge((draws + origin) * unit, (reference + origin) * unit),
    )
    assert moved.verdict == plain.verdict == ("disagree" if shift else "agree")
    np.testing.assert_allclose(moved.table["mean_gap"], plain.table["mean_gap"], atol=1e-6)
