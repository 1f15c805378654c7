"""New rows on a learned graph."""

import graph_problems as problems
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ppl_inference import learn_graph
from ppl_inference.graphs.learners import LEARNERS
from ppl_models import graph_factor_analysis


@pytest.mark.parametrize("model", LEARNERS)
def test_new_rows_are_imputed_with_honest_intervals(model):
    signals, _ = problems.synthetic("geometric", 0, 1500)
    signals = pd.DataFrame(signals + 3 * np.sin(np.arange(1500))[:, None]).add_prefix("n")
    fit, truth = learn_graph(model, signals[:500]), signals[500:].to_numpy()
    new = problems.with_gaps(signals[500:])
    prediction, missing = fit.denoise(new.iloc[:, ::-1]), new.isna().to_numpy()
    low, high = prediction.interval(0.9)["readings"]
    assert np.mean(((low < truth) & (truth < high))[missing]) == pytest.approx(0.9, abs=0.03)
    np.testing.assert_array_equal(prediction.mean["readings"][~missing], truth[~missing])
    one = fit.denoise(new.iloc[0])
    np.testing.assert_allclose(one.mean["signals"], prediction.mean["signals"][0])
    for site, draws in one.sample(5000).items():
        np.testing.assert_allclose(draws.std(0), one.std[site], rtol=0.06, atol=1e-6)
    with pytest.raises(ValueError, match="no node 'n0'"):
        fit.denoise(new.rename(columns={"n0": "other"}))


@pytest.mark.parametrize("model", LEARNERS)
def test_the_score_is_the_mean_log_density_of_the_readings_that_were_seen(model):
    signals = problems.with_gains(problems.field(6, 120))
    fit, new = learn_graph(model, signals[:100]), problems.with_gaps(signals[100:], 0.2)
    # A row of gaps is predicted by the distribution of a row, and one reading gives a column of it.
    blank = fit.denoise(np.full(6, np.nan))
    mean, variances = blank.mean["readings"], blank.std["readings"] ** 2
    slopes = fit.denoise(np.where(np.eye(6), mean + 1, np.nan)).mean["readings"] - mean
    covariance = variances[:, None] * slopes
    expected = [
        stats.multivariate_normal(mean[seen], covariance[seen][:, seen]).logpdf(row[seen])
        for row, seen in zip(new, ~np.isnan(new), strict=True)
    ]
    assert fit.score(new) == pytest.approx(np.mean(expected), rel=1e-9)
    assert fit.score(new[0]) == pytest.approx(expected[0], rel=1e-9)
    with pytest.raises(ValueError, match="no reading to score"):
        fit.score(np.full(6, np.nan))


def test_the_score_prefers_the_right_graph():
    signals, truth = problems.synthetic("Barabási–Albert", 0, 600)
    right, wrong = (
        learn_graph(graph_factor_analysis, signals[:300], **{mask: truth > 0}).score(signals[300:])
        for mask in ("allowed", "forbidden")
    )
    assert right > wrong + 0.1


@pytest.mark.parametrize("rows", [100, 1000])
def test_the_intervals_of_the_signals_cover(rows):
    covered = []
    for seed in range(6):
        rng, truth = np.random.default_rng(seed), problems.synthetic("Erdős–Rényi", seed)[1]
        clean = problems.signals_on(truth, rows, rng, noise=0)
        signals = clean + 0.5 * rng.standard_normal(clean.shape)
        fit = learn_graph(graph_factor_analysis, signals)
        low, high = fit.denoise(signals).interval(0.9)["signals"]
        covered.append(np.mean((low <= clean) & (clean <= high)))
    assert 0.8 < np.mean(covered) < 0.97
