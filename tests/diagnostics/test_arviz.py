import pickle

import arviz as az
import arviz_plots
import arviz_stats
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from diagnostics.cases import (
    PRIOR,
    from_draws,
    line,
    line_answer,
    line_data,
    line_draws,
)
from scipy import stats

from ppl_inference import compare, exact
from ppl_inference.diagnostics import datatree
from ppl_models import linear_regression

X, Y = line_data()
FRAME = pd.DataFrame(X, columns=["a/b", "気温", "c"], index=[f"r{i}" for i in range(60)])


@pytest.fixture(scope="module")
def post():
    return exact(line, FRAME, np.where(np.arange(60) == 7, np.nan, Y))


@pytest.fixture(scope="module")
def tree(post):
    return post.to_arviz()


def test_the_summary_of_a_closed_form_is_exact():
    table = exact(line, FRAME, Y).summary(prob=0.5)
    mean, cov = line_answer(X, Y)
    mean, sd = np.append(mean, mean.sum()), np.sqrt(np.append(np.diag(cov), cov.sum()))
    assert list(table.index) == ["w[a/b]", "w[気温]", "w[c]", "total"]
    assert list(table.columns) == ["mean", "sd", "eti50_lb", "eti50_ub"]
    np.testing.assert_allclose(table.T, [mean, sd, *stats.norm.interval(0.5, mean, sd)], rtol=1e-9)


def test_the_summary_of_draws_is_that_of_arviz():
    post = from_draws(line, (X, Y), line_draws(X, Y))
    tree = post.to_arviz(prior=False, predictive=False, log_likelihood=False)
    ours, theirs = post.summary(), arviz_stats.summary(tree, round_to="none")
    assert list(ours.columns) == list(theirs.columns)
    np.testing.assert_allclose(ours["sd"][:3], tree.posterior["w"].std(["chain", "draw"], ddof=1))
    np.testing.assert_allclose(ours, theirs.loc[ours.index, ours.columns].astype(float), rtol=1e-8)
    halves = post.summary(prob=0.5), arviz_stats.summary(tree, round_to="none", ci_prob=0.5)
    assert halves[0].loc["total", "ess_tail"] == pytest.approx(halves[1].loc["total", "ess_tail"])
    with pytest.raises(ValueError, match="choose one or more of"):
        post.summary(sites="v")


def test_the_tree_is_complete_and_labelled(tree):
    groups = {"posterior", "prior", "prior_predictive", "posterior_predictive", "log_likelihood"}
    assert set(tree.children) == groups | {"observed_data", "log_prior"}
    assert tree.posterior["w"].sel(X_column="気温").shape == (4, 1000)
    assert tree.prior["w"].shape == (1, 500, 3)
    assert float(tree.prior["w"].std()) == pytest.approx(PRIOR, rel=0.08)
    assert list(tree.log_likelihood["y"].y_present[6:8]) == ["r6", "r8"]
    np.testing.assert_array_equal(tree.observed_data["y"], np.delete(Y, 7))


def test_the_tree_survives_netcdf(tree, tmp_path):
    tree.to_netcdf(tmp_path / "tree.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "tree.nc", engine="h5netcdf") as back:
        xr.testing.assert_identical(back.load(), tree)


def test_arviz_takes_the_tree_and_the_closed_form_loo(post, tree):
    theirs, ours = arviz_stats.loo(tree, pointwise=True), post.loo()
    np.testing.assert_allclose(ours.elpd_i, theirs.elpd_i, atol=0.05)
    table = arviz_stats.compare({"closed form": ours, "from draws": theirs})
    assert table["elpd_diff"].abs().max() < 0.5
    assert "elpd_loo" in str(ours)
    figure = (
        arviz_plots.plot_ppc_dist(tree, backend="matplotlib", num_samples=3).viz["figure"].item()
    )
    assert len(figure.axes[0].lines) == 4
    plt.close(figure)


def test_arviz_summarises_and_plots_the_tree(post, tree):
    table = az.summary(tree, var_names=["w"], round_to="none")
    assert list(table.index) == ["w[a/b]", "w[気温]", "w[c]"]
    np.testing.assert_allclose(table["mean"], post.mean["w"], atol=0.01)
    assert float(az.rhat(tree)["total"]) < 1.01
    assert float(az.ess(tree)["total"]) > 3000
    few = pickle.loads(pickle.dumps(tree.sel(draw=slice(0, 50))))
    for plot in (az.plot_trace, az.plot_forest):
        plot(few, var_names=["total"])
        assert any(axes.lines for axes in plt.gcf().axes)
        plt.close("all")


@pytest.mark.filterwarnings("error:Not all models have the same observed data")
def test_arviz_compares_our_loo_with_its_own(post, tree):
    ours = pickle.loads(pickle.dumps(post.loo()))
    theirs = az.loo(tree, pointwise=True)
    assert len(ours.pit) == len(ours["elpd_i"]) == 59
    for models in [{"a": ours, "b": theirs}, {"b": theirs, "a": ours}, {"a": ours, "b": ours}]:
        elpd = az.compare(models, round_to="none")["elpd"]
        np.testing.assert_allclose(elpd, ours.elpd, atol=0.5)


def test_power_scaling_tells_a_tight_prior_from_a_vague_one(tree):
    expected = stats.norm(0, PRIOR).logpdf(tree.posterior["w"])
    np.testing.assert_allclose(tree.log_prior["w"], expected, rtol=1e-12)

    def tight(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("total", dist.Normal(0, 0.1)), 1), obs=y)

    conflicted = exact(tight, np.full(20, 2.0)).to_arviz(prior=False, predictive=False)
    vague, tense = (float(xr.merge([az.psense(t)])["total"]) for t in (tree, conflicted))
    assert vague < 0.05 < tense  # ArviZ's threshold


def test_awkward_site_names_keep_their_values():
    def model(y):
        with numpyro.plate("u", 2):
            slash = numpyro.sample("a/b", dist.Normal(0, 1))
        draw = numpyro.sample("draw", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(slash + draw, 1), obs=y)

    tree = exact(model, np.array([1.0, 3.0])).to_arviz(predictive=False, log_likelihood=False)
    assert set(tree.children) == {"posterior", "observed_data", "log_prior"}  # no prior draws
    assert float(tree.posterior["draw_"].mean()) == pytest.approx(2.0, abs=0.1)
    assert tree.posterior["a∕b"].dims == ("chain", "draw", "u")


def test_large_groups_are_left_out_with_a_warning(post, monkeypatch):
    monkeypatch.setattr(datatree, "LARGE_GROUP", 1000)
    with pytest.warns(UserWarning, match="left out"):
        assert "log_likelihood" not in post.to_arviz(prior=False).children
    with pytest.raises(ValueError, match="GB"):
        post.to_arviz(draws=10**9)


def test_compare_ranks_by_loo_with_fixed_signs():
    fits = {"small": exact(line, X[:, :1], Y), "full": exact(line, X, Y)}
    fits["flat"] = exact(linear_regression, X, Y, prior_scale=np.inf, noise_scale=1.0)
    table = compare(fits)
    assert list(table.index) == ["full", "flat", "small"]
    gaps = fits["small"].loo().elpd_i.values - fits["full"].loo().elpd_i.values
    assert table.loc["small", "elpd_diff"] == pytest.approx(gaps.sum())
    assert table.loc["small", "dse"] == pytest.approx(stats.sem(gaps) * len(gaps))
    assert table["weight"].sum() == pytest.approx(1)
    assert table["weight"].idxmax() == "full"
    evidence = stats.multivariate_normal(cov=PRIOR**2 * X @ X.T + np.eye(60) / 4).logpdf(Y)
    assert table.loc["full", "log_evidence"] == pytest.approx(evidence, rel=1e-9)
    assert np.isnan(table.loc["flat", "log_evidence"])


@pytest.mark.parametrize("rows", [slice(0, 50), slice(None, None, -1)])
def test_compare_refuses_different_data(rows):
    with pytest.raises(ValueError, match="'a' and 'b' were fitted to different data"):
        compare({"a": exact(line, X, Y), "b": exact(line, X[rows], Y[rows])})
