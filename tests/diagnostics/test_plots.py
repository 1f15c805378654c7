"""What the plots draw, read back from their figures."""

import arviz_base
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from diagnostics.cases import NOISE, from_draws, line, line_answer, line_data, line_draws
from scipy import stats

from ppl_inference import cross_check, exact, fit, plots
from ppl_inference.diagnostics import arviz_drawing
from ppl_inference.diagnostics.figures import canvas

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
X, Y = line_data(200, 3)


@pytest.fixture(scope="module")
def post():
    return exact(line, X, Y)


@pytest.fixture(autouse=True)
def other_settings_and_no_pyplot():
    """A user's ArviZ settings change no plot, and no plot is left with pyplot."""
    before = plt.get_fignums()
    settings = {"stats.ci_kind": "hdi", "stats.ci_prob": 0.3, "plot.density_kind": "kde"}
    with arviz_base.rc_context(settings | {"data.sample_dims": ["sample"], "plot.backend": "none"}):
        yield
    assert plt.get_fignums() == before


def labelled(ax, label):
    return next(x for x in (*ax.lines, *ax.collections) if x.get_label() == label)


def test_estimates_are_the_exact_intervals_in_their_rows(post):
    ax = plots.estimates(post).axes[0]
    mean, cov = line_answer(X, Y)
    ends = np.transpose(stats.norm.interval(0.89, mean, np.sqrt(cov.diagonal())))
    unit = np.abs(ends).max()
    assert [x.get_text() for x in ax.get_yticklabels()] == ["w[0]", "w[1]", "w[2]", "total"]
    for row in range(3):
        np.testing.assert_allclose(ax.lines[row].get_xydata().T, [ends[row] / unit, [row, row]])
        np.testing.assert_allclose(ax.collections[row].get_offsets(), [[mean[row] / unit, row]])


def test_a_comparison_shows_two_standard_errors_of_each_difference():
    table = pd.DataFrame({"elpd_diff": [0.0, -9.0], "dse": [0.0, 2.0]}, index=["b", "a"])
    ax = plots.comparison(table).axes[0]
    assert [x.get_text() for x in ax.get_yticklabels()] == ["b", "a"]
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[-13, 1], [-5, 1]])


def test_densities_show_a_shifted_result_beside_the_chains():
    shifted = from_draws(line, (X, Y), {"w": line_draws(X, Y)["w"] + [0, 0.2, 0]})
    ax = plots.densities(cross_check(shifted, line_draws(X, Y, seed=1))).axes[0]
    result, chains = labelled(ax, "result").get_xydata(), ax.collections[0].get_paths()[0].vertices
    assert ax.get_title() == "w[1]"
    peaks = [points[points[:, 1].argmax(), 0] for points in (chains, result)]
    np.testing.assert_allclose(peaks, line_answer(X, Y)[0][1] + np.array([0, 0.2]), atol=0.03)
    assert result[:-1, 1] @ np.diff(result[:, 0]) == pytest.approx(1)


def test_the_predictive_band_is_the_central_nine_tenths(post):
    ax = plots.predictive(post).axes[0]
    x, y = labelled(ax, "90% predictive band").get_paths()[0].vertices.T
    assert np.abs(y - x).mean() == pytest.approx(stats.norm.ppf(0.95) * NOISE, rel=0.03)
    points = np.column_stack([X @ post.mean["w"], Y])
    np.testing.assert_allclose(labelled(ax, "inside").get_offsets(), points)
    assert 10 < len(labelled(ax, "outside").get_offsets()) < 30


def test_replicates_of_binary_data_show_the_share_of_each_value():
    def coin(y):
        numpyro.sample(
            "y", dist.Bernoulli(numpyro.sample("p", dist.Beta(1, 1))).expand([40]), obs=y
        )

    draws = {"p": np.random.default_rng(0).beta(11, 31, (2, 100))}
    ax = plots.replicates(from_draws(coin, (np.arange(40) // 30,), draws)).axes[0]
    assert len(ax.lines) == 21
    steps = [[-0.5, 0.75], [0.5, 0.25], [1.5, 0.25]]
    np.testing.assert_allclose(labelled(ax, "observed").get_xydata(), steps)


def test_predictions_that_are_all_too_high_do_not_look_calibrated():
    ax = canvas()[1]
    arviz_drawing.uniformity(ax, np.linspace(0.001, 0.5, 100))
    assert max(np.max(x.get_ydata()) for x in ax.lines) == pytest.approx(0.5, abs=0.03)


def test_influence_keeps_the_place_of_a_row_among_many():
    many, y = line_data(3000, 3)
    many[2345] *= 200
    ax = plots.influence(exact(line, many, y)).axes[0]
    points = np.ma.compress_rows(labelled(ax, "observations").get_offsets())
    assert len(points) < 1300 and points[points[:, 1].argmax(), 0] == 2345
    assert list(labelled(ax, "influential above").get_ydata()) == [0.5, 0.5]
    assert ax.texts[0].get_text() == "y[2345]"


def test_one_observation_of_one_parameter_is_drawn():
    post = exact(line, X[:1, :1], Y[:1])
    for draw in plots.predictive, plots.replicates, plots.calibration, plots.influence:
        assert "<svg" in draw(post)._repr_html_()


def test_ranks_leave_out_an_entry_that_is_constant():
    draws = {"w": line_draws(X, Y, (2, 100))["w"] * [1, 0, 1]}
    figure = plots.ranks(from_draws(line, (X, Y), draws))
    assert {ax.get_title() for ax in figure.axes} == {"w[0]", "w[2]"}


@pytest.mark.parametrize("chains", [1, 2, 3, 4])
def test_ranks_mark_a_chain_that_drifts_and_none_that_mix(chains):
    mixed = line_draws(X, Y, (chains, 400))["w"]
    drifting = mixed.copy()
    drifting[0, : 200 * chains] += 3 * mixed.std((0, 1))
    for draws, inside in [(mixed, True), (drifting, False)]:
        ax = plots.ranks(from_draws(line, (X, Y), {"w": draws})).axes[0]
        marked = sum(
            np.isfinite(np.ma.filled(x.get_offsets(), np.nan)).all(1).sum() for x in ax.collections
        )
        assert (marked == 0) == inside


@pytest.mark.parametrize(("bend", "misfit"), [(0.0, False), (1.0, True)])
def test_reliability_marks_a_missing_term_and_not_rows_that_share_a_chance(bend, misfit):
    rng, x = np.random.default_rng(0), np.tile([-2.0, -1, 0, 1, 2], 120)
    y = rng.binomial(1, stats.logistic.cdf(x + bend * (x**2 - 2)))

    def model():
        w = numpyro.sample("w", dist.Normal(0, 3).expand([2]))
        numpyro.sample("y", dist.Bernoulli(logits=w[0] + w[1] * x), obs=y)

    ax = plots.reliability(fit(model, draws=250)).axes[0]
    inside, outside = (labelled(ax, label).get_ydata() for label in ("inside", "outside"))
    assert np.mean([*inside, *outside]) == pytest.approx(y.mean())
    assert (len(outside) > 3) == misfit
