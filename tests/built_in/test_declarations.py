"""A declaration binds the function or the class that makes it, and no wrapper or subclass."""

from functools import partial, wraps

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, sample

from ppl_inference import analyze, exact
from ppl_inference.errors import ModelChangedError
from ppl_models import GraphNormal, linear_regression
from ppl_models.regression import ReferenceVariance

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(9, 2)), rng.normal(size=9)
PATH = np.eye(3, k=1) + np.eye(3, k=-1)


class Heavier(GraphNormal):
    def log_prob(self, value, intermediates=None):
        return -((1 - super().log_prob(value)) ** 0.5)


class Steeper(ReferenceVariance):
    def log_prob(self, value, intermediates=None):
        return super().log_prob(value) - value


@pytest.mark.parametrize(("prior", "sampled"), [(GraphNormal, ()), (Heavier, ("z",))])
def test_a_subclass_of_a_declared_gaussian_is_not_read_as_one(prior, sampled):
    def model():
        sample("y", dist.Normal(sample("z", prior(PATH))), obs=Y[:3])

    assert analyze(model).sampled_sites == sampled


@pytest.mark.parametrize(("prior", "sampled"), [(ReferenceVariance, ()), (Steeper, ("v",))])
def test_a_subclass_of_a_declared_variance_prior_is_not_conjugate(prior, sampled):
    def model():
        sd = sample("v", prior(1.0, 1.0)) ** 0.5
        sample("y", dist.Normal(sample("mean", dist.Normal(0, sd)), sd), obs=Y)

    assert analyze(model).sampled_sites == sampled


def test_a_wrapper_gets_its_frame_and_has_its_indices_checked():
    @wraps(linear_regression)
    def model(X, y=None):
        effects = sample("effects", dist.Normal().expand([3]))
        sample("y", dist.Normal(effects[X["group"].to_numpy()]), obs=y)

    with pytest.raises(IndexError, match="has -1 at row 0, column 'group'"):
        exact(model, pd.DataFrame({"group": np.arange(9) % 3 - 1}), Y)


def test_a_wrapper_is_watched_for_changes():
    units = np.ones(2)

    @wraps(linear_regression)
    def model(X, y=None):
        linear_regression(X * units, y, prior_scale=1.0, noise_scale=1.0)

    post = exact(model, X, Y)
    units[0] = 2
    with pytest.raises(ModelChangedError):
        post.predict(X[:2])


@pytest.mark.parametrize("around", [partial, partial(handlers.scale, scale=0.5)])
def test_partial_and_handlers_keep_the_column_labels(around):
    frame = pd.DataFrame(X, columns=["age", "dose"])
    post = exact(around(linear_regression), frame, Y, prior_scale=1.0, noise_scale=1.0)
    assert list(post.summary(sites="w").index) == ["w[age]", "w[dose]"]
