"""Partitioned data give the in-memory answer, on the local scheduler and on a cluster."""

import os
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from numpyro import sample

from ppl_inference import exact, fit
from ppl_inference.model.partitions import Partitions
from ppl_inference.model.prepare import prepare
from ppl_inference.model.structure import read
from ppl_inference.posteriors import partitioned
from ppl_inference.rows.collapsed import Collapsed
from ppl_inference.rows.varying import VaryingReader
from ppl_inference.samplers.target import Target
from ppl_models import linear_regression

rng = np.random.default_rng(0)
N = 25_000
X, GROUP = rng.normal(5, [1, 100, 0.01], (N, 3)), np.sort(rng.integers(6, size=N))
Y = X @ [1, 0.01, 30] + GROUP / 10 + rng.normal(size=N)


def assert_same(found, wanted):
    for site in wanted.mean:
        assert abs((found.mean[site] - wanted.mean[site]) / wanted.std[site]).max() < 1e-9
        np.testing.assert_allclose(found.std[site], wanted.std[site], rtol=1e-9)
    assert found.log_evidence == pytest.approx(wanted.log_evidence, abs=1e-7)


@pytest.fixture(scope="module")
def whole():
    return exact(linear_regression, X, Y)


@pytest.mark.parametrize("rows", [(N,), (1000,) * 25, (0, 3, 0, 12_000, 1, 12_996, 0)])
def test_no_partitioning_changes_the_answer(whole, rows):
    assert_same(
        exact(linear_regression, da.from_array(X, (rows, 2)), da.from_array(Y, 7000)), whole
    )


def test_parquet_keeps_its_labels_and_predictions_stay_lazy(whole, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=Y)
    dd.from_pandas(frame, npartitions=3).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    post = exact(linear_regression, table[["a", "b", "c"]], table["y"])
    assert_same(post, whole)
    assert "w[b]" in post.summary().index

    lazy, wanted = post.predict(table[["c", "a", "b"]]), whole.predict(X)
    assert isinstance(lazy.mean["y"], da.Array)
    np.testing.assert_allclose(lazy.mean["y"].compute(), wanted.mean["y"], rtol=1e-10)
    np.testing.assert_allclose(lazy.std["y"].compute(), wanted.std["y"], rtol=1e-9)
    np.testing.assert_allclose(
        lazy.interval(0.5)["y"].compute(), wanted.interval(0.5)["y"], rtol=1e-9
    )


def test_lazy_draws_have_their_own_noise_in_each_partition(whole):
    twice = da.from_array(np.tile(X[:1], (2, 1)), ((1, 0, 1), 3))
    draws = whole.predict(twice).sample(2000)["y"].compute()
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.1
    assert draws.std() == pytest.approx(whole.predict(X[:1]).std["y"][0], rel=0.05)


def multilevel(X, group, y):
    effects = sample("tau", dist.HalfNormal()) * sample("z", dist.Normal().expand([6]))
    mean = X @ sample("w", dist.Normal(0, 100).expand([3])) + effects[group]
    sample(
        "y", dist.Normal(mean, sample("sigma", dist.HalfNormal().expand([2]))[group // 3]), obs=y
    )


def test_fit_compresses_partitions_that_hold_other_groups_than_the_first():
    wanted = fit(multilevel, X, GROUP, Y)
    found = fit(multilevel, *(da.from_array(x, 4000) for x in (X, GROUP, Y)))
    assert found.log_evidence == pytest.approx(wanted.log_evidence, abs=0.02)
    for site in wanted.mean:
        assert abs((found.mean[site] - wanted.mean[site]) / wanted.std[site]).max() < 0.12


def change_point(t, y):
    after = t > sample("change", dist.Uniform(0, 100))
    before, since = sample("levels", dist.Normal(0, 5).expand([2]))
    sample("y", dist.Normal(jnp.where(after, since, before)), obs=y)


def test_rows_that_look_alike_at_one_value_of_a_sampled_site_are_kept_apart():
    t = np.random.default_rng(1).integers(1, 100, N).astype(float)
    y = np.random.default_rng(2).normal(2.0 * (t > 60))
    post = fit(change_point, da.from_array(t, 9000), da.from_array(y, 9000))
    assert post.mean["change"] == pytest.approx(60.5, abs=0.05)
    np.testing.assert_allclose(
        post.mean["levels"], [y[t <= 60].mean(), y[t > 60].mean()], atol=2e-3
    )
    with pytest.raises(ValueError, match="do not compress"):
        fit(change_point, da.from_array(t + np.arange(N) / N, 9000), da.from_array(y, 9000))


SCALES = {
    "gathered": lambda s, g: jnp.exp(s[g]),
    "taken": lambda s, g: jax.nn.softplus(jnp.take(s, g)),
    "dot": lambda s, g: jnp.exp(np.eye(3)[g] @ s),
    "sum": lambda s, g: jnp.exp((np.eye(3)[g] * s).sum(1)),
    "chosen": lambda s, g: jnp.sqrt(jnp.where(g > 0, s[0] ** 2, 1.0) + g * s[1] ** 2),
    "sorted": lambda s, g: jnp.exp(jnp.sort(s))[g],
    "scanned": lambda s, g: jax.lax.scan(lambda c, x: (c + x**2, c), 1.0, s)[1][g],
    "clipped": lambda s, g: jnp.maximum(jnp.exp(s[0]), g / 100),
}


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_partitions_share_coefficients_however_the_model_computes_them(monkeypatch, scale):
    def model(g, y):
        sd = scale(sample("s", dist.Normal().expand([3])), g)
        sample("y", dist.Normal(sample("mean", dist.Normal()), sd), obs=y)

    monkeypatch.setattr(partitioned, "_HEAD_ROWS", 20)
    g, y = np.r_[np.arange(40) % 3, [2] * 30, [1] * 20], Y[:90] - Y.mean()
    parts = Partitions((da.from_array(g, 35), da.from_array(y, 35)), {})
    head = VaryingReader(read(partitioned.first_rows(model, parts)))
    found = Target(Collapsed(head, partitioned.varying_rows_of_all(parts, head)))
    wanted = Target(Collapsed(VaryingReader(read(prepare(model, (g, y), {})))))
    points = np.array([[-5.0, 1, 0.3], [0.5, -1, 2]])
    np.testing.assert_allclose(found.density(points), wanted.density(points), rtol=1e-11)


def centred(X, y):
    sample("y", dist.Normal((X - X.mean(0)) @ sample("w", dist.Normal().expand([3]))), obs=y)


def scaled_prior(X, y):
    sample("y", dist.Normal(X @ sample("w", dist.Normal(0, 1 / X.std(0)))), obs=y)


def row_effects(X, y):
    sample("y", dist.Normal(sample("u", dist.Normal().expand([len(y)]))), obs=y)


def heavy_tails(X, y):
    sample("y", dist.StudentT(4, X @ sample("w", dist.Normal().expand([3]))), obs=y)


def row_scales(X, y):
    scale = (1 + X[:, 0] ** 2) ** sample("power", dist.Uniform())
    sample("y", dist.Normal(X @ sample("w", dist.Normal().expand([3])), scale), obs=y)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (centred, "depends on the other rows"),
        (scaled_prior, "prior of 'w' is computed from the data"),
        (row_effects, "belongs to one batch"),
        (row_scales, "do not compress"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(model, reason):
    with pytest.raises(ValueError, match=f"cannot be split by rows.*{reason}"):
        fit(model, da.from_array(X, 9000), da.from_array(Y, 9000))


def test_a_model_that_needs_plain_nuts_asks_for_the_rows():
    with pytest.raises(ValueError, match=r"no Gaussian block.*Use \.compute"):
        fit(heavy_tails, da.from_array(X, 9000), da.from_array(Y, 9000))


def test_a_bad_partition_is_named():
    spoilt = X.copy()
    spoilt[23_007, 1] = np.inf
    with pytest.raises(ValueError, match=r"partition 23, X has inf at row 7, column 1"):
        exact(linear_regression, da.from_array(spoilt, 1000), Y)


def nested(data):
    (X, group), y = data["inputs"], np.asarray(data["y"]) if "y" in data else None
    mean = (
        X @ sample("w", dist.Normal().expand([3])) + sample("u", dist.Normal().expand([6]))[group]
    )
    sample("y", dist.Normal(mean), obs=y)


@pytest.mark.parametrize("in_memory", [list, pd.Series, xr.DataArray])
def test_collections_inside_containers_are_partitioned(in_memory):
    rows, chunk = slice(None, None, 50), 200
    wanted = exact(nested, {"inputs": (X[rows], GROUP[rows]), "y": Y[rows]})
    inputs = da.from_array(X[rows], chunk), da.from_array(GROUP[rows], chunk)
    post = exact(nested, {"inputs": inputs, "y": in_memory(Y[rows])})
    assert_same(post, wanted)
    lazy = post.predict({"inputs": inputs}).mean["y"]
    assert lazy.chunks == ((200, 200, 100),)
    np.testing.assert_allclose(lazy.compute(), wanted.predict().mean["y"])


def test_every_partition_gets_the_checks_of_codes_and_labels():
    coded = np.where(np.arange(N) == 24_007, -1, GROUP)
    with pytest.raises(ValueError, match=r"partition 6, data\['inputs'\]\[1\] has -1 at row 7"):
        exact(nested, {"inputs": (da.from_array(X, 4000), coded), "y": Y})
    table = pd.DataFrame({"x": X[:, 0], "y": Y})
    shifted = table.y.set_axis(np.arange(N) + (np.arange(N) > 24_000))
    parts = [dd.from_pandas(x, chunksize=12_500) for x in (table[["x"]], shifted)]
    with pytest.raises(ValueError, match=r"partition 1, X and y .* match only in part"):
        exact(linear_regression, *parts)


@pytest.mark.slow
def test_a_worker_that_dies_in_mid_run_changes_nothing(whole, tmp_path):
    marker = str(tmp_path / "died")

    def die_once(block, block_id=None):
        if block_id[0] == 9 and not Path(marker).exists():
            Path(marker).touch()
            os._exit(1)
        return block

    design = da.from_array(X, (2500, 3)).map_blocks(die_once, meta=np.empty((0, 0)))
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster):
        post = exact(linear_regression, design, da.from_array(Y, 2500))
    assert Path(marker).exists()
    assert_same(post, whole)
