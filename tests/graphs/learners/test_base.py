"""A new graph model needs only its learner and an entry in the table."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from ppl_inference import cross_check, learn_graph
from ppl_inference.graphs.alternation import Learned
from ppl_inference.graphs.learners import LEARNERS
from ppl_inference.graphs.learners.base import Learner, Limits, Mode, SiteValues
from ppl_models.signals import ends_of, permitted_keys


def pairs_and_distances(deviations, allowed, forbidden):
    size = deviations.shape[1]
    source, target = ends_of(permitted_keys(tuple(range(size)), allowed, forbidden), size)
    return source, target, np.sum((deviations[:, source] - deviations[:, target]) ** 2, axis=0)


def inverse_distance(signals, *, degree=None, allowed=None, forbidden=None):
    """Each pair has a weight of its own, whose mode is 20 over the pair's squared distance."""
    distances = pairs_and_distances(signals - signals.mean(0), allowed, forbidden)[2]
    numpyro.sample("weights", dist.Gamma(21.0, jnp.asarray(distances)).to_event(1))


class InverseDistanceLearner(Learner):
    limits = Limits(nodes=20, remedy="Use fewer")

    def require_settings(self, size, settings):
        pass

    def learn(self, data, nodes, settings):
        *ends, distances = pairs_and_distances(
            data.rows, settings["allowed"], settings["forbidden"]
        )
        return Mode(Learned(*ends, 20 / distances, np.zeros(1), True), np.array)

    def site_values(self, fit, permitted):
        values = {"weights": fit.weights_at(permitted)}
        return SiteValues({}, permitted, values, {"weights": dist.constraints.positive}, "weights")


def test_a_new_model_is_learned_split_denoised_and_checked(monkeypatch, signals):
    monkeypatch.setitem(LEARNERS, inverse_distance, InverseDistanceLearner())
    fit = learn_graph(inverse_distance, signals).with_stability(2)
    assert len(fit.edges) == 66 and (fit.edges.stability == 1).all()
    assert np.isfinite(fit.denoise(signals[0]).std["signals"]).all()
    assert cross_check(fit, chains=1).verdict == "agree"
    with pytest.raises(ValueError, match="inverse_distance takes 20 nodes at most"):
        learn_graph(inverse_distance, np.zeros((3, 21)))
