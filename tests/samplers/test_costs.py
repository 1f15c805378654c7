"""NUTS takes the whole model where its marginal would cost more."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

from ppl_inference.model.prepare import prepare
from ppl_inference.model.structure import read
from ppl_inference.rows.collapsed import Collapsed
from ppl_inference.rows.varying import VaryingReader
from ppl_inference.samplers.costs import whole_is_quicker


def local_scales(X, y, prior):
    scales = sample("scales", prior.expand([X.shape[1]]))
    w = scales * sample("z", dist.Normal().expand([X.shape[1]]))
    sample("y", dist.Normal(X @ w, 2.0), obs=y)


@pytest.mark.parametrize(
    ("columns", "prior", "quicker"),
    [
        (30, dist.LogNormal(-1, 0.5), False),
        (150, dist.LogNormal(-1, 0.5), True),
        pytest.param(150, dist.HalfCauchy(1.0), False, marks=pytest.mark.slow),
    ],
    ids=["cheap marginal", "easy whole", "hard whole"],
)
def test_the_choice(columns, prior, quicker):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, columns))
    y = X @ rng.normal(0, 0.4, columns) + 2 * rng.normal(size=300)
    call = prepare(lambda X, y: local_scales(X, y, prior), (X, y), {})
    assert whole_is_quicker(Collapsed(VaryingReader(read(call))), 0) == quicker
