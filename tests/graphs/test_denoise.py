"""New rows on a learned graph."""

import graph_problems as problems
import numpy as np
import pandas as pd
import pytest

from ppl_inference import learn_graph
from ppl_inference.graphs.learners import LEARNERS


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
