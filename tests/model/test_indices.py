"""An index out of range, or a negative one from the data, is refused where it matters."""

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
        (lambda z, g: z[g - 1], GROUP + 1),
        (lambda z, g: z[(g - 1) % 3], GROUP),
        (lambda z, g: z[np.arange(12) % 3 - 2] * g, GROUP),
        (lambda z, g: z[np.arange(g.max() + 1) - 1][g], GROUP),
        (lambda z, g: z[np.full(12, -1)] * g, GROUP),
        (lambda z, g: jnp.roll(z, 1)[g], GROUP),
        (lambda z, g: jnp.where(g > 0, z[g - 1], 0), CODED),
        (lambda z, g: z[np.arange(12) % 3 - 1] + jnp.where(g > 0, z[g - 1], 0), GROUP),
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


def test_what_the_model_closes_over_is_checked():
    with pytest.raises(IndexError, match="index 3 is out of range"):
        prepare(lambda: robust(GROUP + 1, Y), (), {})


def test_a_loop_over_what_the_model_closes_over_is_checked_on_request():
    call = prepare(lambda: model_of(LOOKUPS["scan"])(GROUP + 1, Y), (), {})
    with pytest.raises(IndexError, match="index 3 is out of range"):
        indices.require_valid_indices(call, always=True)


def test_indices_in_range_cost_no_second_trace():
    runs = []
    prepare(lambda g, y: runs.append(plain(g, y)), (GROUP, Y), {})
    assert len(runs) == 1


from_one = model_of(lambda z, g: z[g - 1])
WRAPS = r"gets the index {} from its data.*g has {} at row {}.*\(...\) % 3"


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("code", [0, -1])
def test_a_code_below_one_is_refused_where_groups_count_from_one(name, code):
    model = model_of(lambda z, g: LOOKUPS[name](z, g - 1))
    with pytest.raises(IndexError, match=WRAPS.format(code - 1, code, 4)):
        prepare(model, (np.where(CODED < 0, code, GROUP + 1), Y), {})


@pytest.mark.parametrize("backend", [exact, fit, nuts])
def test_every_backend_refuses_a_wrap_from_the_data(backend):
    with pytest.raises(IndexError, match=WRAPS.format(-1, 0, 0)):
        backend(from_one, GROUP, Y)


@pytest.mark.parametrize(
    ("mean", "data", "said"),
    [
        (lambda z, g: z[g - 1], np.zeros(12, int), "g has 0 at row 0"),
        (lambda z, g: z[g.code.values - 1], pd.DataFrame({"x": Y, "code": GROUP}), "column 'code'"),
        (lambda z, g: z[g["k"].to_numpy() - 1], pl.DataFrame({"k": GROUP * 0}), "column 'k'"),
        (lambda z, g: z[np.digitize(g, [0.2, 1, 2]) - 1], Y + 0.125, "g has 0.125 at row 0"),
        (lambda z, g: z[1 - g], GROUP, "comes from g"),
        (lambda z, g: z[g], 2 * np.minimum(CODED, 1), "g has -2 at row 4"),
        (lambda z, g: z[TABLE[g - 1]], np.where(CODED < 0, -1, GROUP + 1), "g has -1 at row 4"),
        (lambda z, g: z[g.astype(int) - 1], np.where(CODED < 0, np.nan, GROUP + 1), "NaN at row 4"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_wrap_is_found_however_the_data_lead_to_it(mean, data, said):
    with pytest.raises(IndexError, match=said):
        prepare(model_of(mean), (data, Y), {})


def test_a_new_row_that_wraps_is_refused_also_when_its_kind_of_batch_recurs():
    post = exact(from_one, GROUP + 1, Y)
    for seen in range(5):
        if seen in (0, 4):
            for g in 0, -1:
                with pytest.raises(IndexError, match=WRAPS.format(g - 1, g, 0)):
                    post.predict(g)
                with pytest.raises(IndexError, match=WRAPS.format(g - 1, g, 0)):
                    post.update(g, 1.0)
        assert post.predict(3).mean["y"] == post.mean["z"][2]
        post = post.update(2, 1.0)


def test_a_new_value_below_the_first_bin_is_refused():
    post = exact(model_of(lambda z, x: z[np.digitize(x, [0, 1, 2]) - 1]), Y + 0.125, Y)
    with pytest.raises(IndexError, match="gets the index -1 from its data"):
        post.predict([-7.5])


def test_a_missing_row_with_no_group_gets_no_prediction():
    post = exact(plain, np.append(GROUP, -1), np.append(Y, np.nan))
    with pytest.raises(IndexError, match="pandas' code"):
        post.predict()


def test_a_nan_that_is_cast_to_an_index_is_no_group():
    def cast(group, y=None):
        plain(jnp.asarray(group).astype(int), y)

    post = exact(cast, np.append(GROUP, np.nan), np.append(Y, np.nan))
    np.testing.assert_allclose(post.mean["z"], exact(plain, GROUP, Y).mean["z"])
    with pytest.raises(IndexError, match="group has NaN at row 1"):
        post.predict([0.0, np.nan])
    with pytest.raises(IndexError, match="group has NaN at row 12"):
        exact(cast, np.append(GROUP, np.nan), np.append(Y, 1.0))


def test_nuts_checks_indices_that_the_model_closes_over():
    with pytest.raises(IndexError, match="index 3 is out of range"):
        nuts(lambda y: plain(GROUP + 1, y), Y)


def test_a_missing_code_is_not_added_to_the_last_group():
    def totals(group):
        parts = sample("parts", dist.Normal().expand([len(group)]))
        sample("y", dist.Normal(jnp.zeros(3).at[group].add(parts), 1), obs=np.ones(3))

    assert exact(totals, GROUP).mean["parts"] == pytest.approx(0.2)
    with pytest.raises(IndexError, match="pandas' code"):
        exact(totals, np.append(GROUP, -1))
    assert exact(lambda g: totals(g - 1), GROUP + 1).mean["parts"] == pytest.approx(0.2)
    with pytest.raises(IndexError, match=r"index -1 from its data.*g has 0"):
        exact(lambda g: totals(g - 1), np.append(GROUP + 1, 0))


def test_a_write_that_the_model_counts_from_the_end_or_discards_stays_legal():
    def totals(g):
        parts = sample("parts", dist.Normal().expand([3]))
        sums = jnp.zeros(3).at[g - 1].add(parts * (g > 0)).at[jnp.arange(2) - 1].add(1.0)
        sample("y", dist.Normal(sums, 1), obs=np.array([3.0, 4, 0]))

    assert exact(totals, np.array([1, 2, 0])).mean["parts"] == pytest.approx([1, 2, 0])
