"""An index out of range, or pandas' code −1, is refused wherever it bears on a result."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro import sample

from ppl_inference import Posterior, exact, fit, nuts
from ppl_inference.model import indices
from ppl_inference.model.batches import Batches
from ppl_inference.model.prepare import prepare
from ppl_inference.posteriors.sampled import Sampled
from ppl_inference.samplers.chains import Chains

GROUP = np.arange(12) % 3
CODED = np.where(np.arange(12) == 4, -1, GROUP)
Y = GROUP + np.linspace(0, 1, 12)
TABLE = np.array([0, 1, 1])
MISSING = r"-1.*pandas' code for a missing or unseen group.*Drop those rows"


def model_of(mean):
    def model(g, y=None):
        sample("y", dist.Normal(mean(sample("z", dist.Normal().expand([3])), g)), obs=y)

    return model


plain = model_of(lambda z, g: z[g])


def robust(g, y=None):
    sample("y", dist.StudentT(5, sample("z", dist.Gamma(2, 1).expand([3]))[g]), obs=y)


LOOKUPS = {
    "index": lambda z, g: z[g],
    "take": lambda z, g: jnp.take(z, g),
    "two axes": lambda z, g: jnp.outer(z, np.arange(2.0))[g, np.ones(12, int)],
    "column": lambda z, g: jnp.outer(np.arange(2.0), z)[1, g],
    "vmap": lambda z, g: jax.vmap(lambda i: z[i])(g),
    "scan": lambda z, g: jax.lax.scan(lambda c, i: (c, z[i]), 0.0, g)[1],
    "JAX table": lambda z, g: z[jnp.asarray(TABLE)[g]],
    "guarded once of twice": lambda z, g: jnp.where(g % 3 == g, z[g], 0) + z[g],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_every_kind_of_lookup_is_checked(name):
    model = model_of(LOOKUPS[name])
    prepare(model, (GROUP, Y), {})
    with pytest.raises(IndexError, match=r"g has -1 at row 4.*\(test_indices.py:\d+\).*Drop"):
        prepare(model, (CODED, Y), {})
    with pytest.raises(IndexError, match=r"index 3 is out of range for 3 .* g has 3 at row 2"):
        prepare(model, (GROUP + 1, Y), {})


LEVELS = pd.Index(["a", "b", "c"])
NAMES = np.array(["a", "b", "c", "unseen"])[CODED]


@pytest.mark.parametrize(
    ("mean", "data"),
    [
        (lambda z, g: z[TABLE[g]], CODED),
        (lambda z, g: z[0] * np.array([1.0, 2.0, 4.0])[g], CODED),
        (lambda z, g: z[g[:, 1].astype(int)], np.c_[Y, CODED]),
        (lambda z, g: z[g["in"][0]], {"in": (CODED, "codes")}),
        (lambda z, g: z[g.code.values], pd.DataFrame({"code": CODED.astype(np.int8)})),
        (lambda z, g: z[g["code"].to_numpy()], pl.DataFrame({"code": CODED})),
        (lambda z, g: z[LEVELS.get_indexer(g)], NAMES),
        (lambda z, g: z[LEVELS.get_indexer(g.name)], pd.DataFrame({"name": NAMES})),
        (lambda z, g: z[g.codes], pd.Categorical.from_codes(CODED, LEVELS)),
    ],
)
def test_the_code_is_found_however_it_reaches_the_lookup(mean, data):
    with pytest.raises(IndexError, match=MISSING):
        exact(model_of(mean), data, Y)


def design_of(mean, g):
    with jax.enable_x64(True):
        return np.array([mean(jnp.asarray(unit), g) for unit in np.eye(3)]).T


@pytest.mark.parametrize(
    ("mean", "g"),
    [
        (lambda z, g: z[-1] * g, CODED),
        (lambda z, g: z[g - 1], GROUP),
        (lambda z, g: z[g], GROUP - 3),
        (lambda z, g: z[np.arange(12) % 3 - 1] * g, CODED),
        (lambda z, g: z[g + 1], GROUP - 1),
        (lambda z, g: z[g % 3], CODED),
        (lambda z, g: z[np.where(g == -1, 2, g)], CODED),
        (lambda z, g: jnp.where(g == -1, 0, z[g]), CODED),
        (lambda z, g: z[g] * (g >= 0), CODED),
        (lambda z, g: jnp.where(g >= 0, z[TABLE[g]], 0), CODED),
        (lambda z, g: z.at[g].get(mode="clip"), GROUP + 1),
    ],
)
def test_what_the_model_writes_itself_or_discards_stays_legal(mean, g):
    design = design_of(mean, g)
    wanted = np.linalg.solve(design.T @ design + np.eye(3), design.T @ Y)
    np.testing.assert_allclose(exact(model_of(mean), g, Y).mean["z"], wanted, atol=1e-12)


def masked(g, y=None):
    mean = numpyro.deterministic("mean", sample("z", dist.Normal().expand([3]))[g])
    sample("y", dist.Normal(mean).mask(g >= 0), obs=y)


@pytest.mark.parametrize(("model", "y"), [(masked, Y), (plain, np.where(CODED < 0, np.nan, Y))])
def test_a_masked_row_may_have_the_code_but_gets_no_prediction(model, y):
    post, kept = exact(model, CODED, y), CODED >= 0
    np.testing.assert_allclose(post.mean["z"], exact(plain, CODED[kept], Y[kept]).mean["z"])
    with pytest.raises(IndexError, match=MISSING):
        post.predict(CODED[3:5])


def test_a_lookup_that_serves_only_a_deterministic_site_is_checked():
    def model(wanted):
        numpyro.deterministic("chosen", sample("z", dist.Normal().expand([3]))[wanted])

    with pytest.raises(IndexError, match=MISSING):
        exact(model, [0, -1])


def test_a_new_row_is_checked_also_when_its_kind_of_batch_recurs():
    post = exact(model_of(lambda z, g: z[0] * jnp.arange(3.0)[g]), GROUP, Y)
    for g, y in zip(GROUP[:4], Y, strict=False):
        post.predict(g)
        post = post.update(g, y)
    for g, said in (-1, MISSING), (3, "index 3 is out of range"):
        with pytest.raises(IndexError, match=said):
            post.predict(g)
        with pytest.raises(IndexError, match=said):
            post.update(g, 1.0)


def test_an_unseen_label_in_one_new_row_is_refused():
    model = model_of(lambda z, g: z[LEVELS.get_indexer(g.name)])
    post = exact(model, pd.DataFrame({"name": LEVELS[GROUP]}), Y)
    assert post.predict(pd.DataFrame({"name": ["c"]})).mean["y"] == post.mean["z"][2]
    with pytest.raises(IndexError, match=MISSING):
        post.predict(pd.DataFrame({"name": ["unseen"]}))


@pytest.mark.parametrize("backend", [fit, nuts])
def test_plain_nuts_refuses_groups_that_are_numbered_from_one(backend):
    with pytest.raises(IndexError, match=r"index 3 is out of range.*Number the groups from 0"):
        backend(robust, GROUP + 1, Y)


def test_predictions_from_draws_are_checked():
    call = prepare(robust, (GROUP, Y), {})
    post = Posterior(Sampled(call, Chains({"z": np.ones((1, 4, 3))})), Batches(call), "nuts")
    for g, said in ([0, -1], MISSING), ([3], "index 3 is out of range"):
        with pytest.raises(IndexError, match=said):
            post.predict(g)


def test_a_bin_past_the_last_is_refused_for_new_rows():
    post = exact(model_of(lambda z, x: z[0] * jnp.arange(3.0)[x.astype(int)]), GROUP + 0.5, Y)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        post.predict([3.5])


def test_a_constrained_site_is_probed_inside_its_support():
    def model(g, y):
        shares = sample("shares", dist.Dirichlet(np.ones((3, 4))))
        sample("y", dist.Categorical(shares[g]), obs=y)

    with pytest.raises(IndexError, match=MISSING):
        prepare(model, (CODED, GROUP), {})


def test_what_the_model_closes_over_is_checked_on_request():
    call = prepare(lambda: robust(GROUP + 1, Y), (), {})
    with pytest.raises(IndexError, match="index 3 is out of range"):
        indices.require_valid_indices(call, always=True)


def test_indices_are_not_traced_if_no_argument_can_be_one():
    runs = []
    prepare(lambda x, flags: runs.append(x), (Y + 0.01, Y > 1), {})
    assert len(runs) == 1  # to list the sites
    prepare(lambda x: runs.append(x), (GROUP,), {})
    assert len(runs) == 3
