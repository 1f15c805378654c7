"""A new batch inherits the settings of the fit, and must bring all that runs over its rows."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro import sample

from model.cases import BATCH_BOUND, GROUP, OFFSET, Pair, Record, T, Y, line, slope
from ppl_inference import exact


@pytest.mark.parametrize("rows", [1, 30])
def test_a_per_row_argument_that_is_left_out_is_named(rows):
    post = exact(line, T[:rows], Y[:rows], offset=OFFSET[:rows])
    wanted = slope(T[:rows], (Y - OFFSET)[:rows]) * T
    np.testing.assert_allclose(post.predict(T, offset=OFFSET).mean["y"], wanted + OFFSET)
    np.testing.assert_allclose(post.predict(T, offset=0.0).mean["y"], wanted)
    for leave_out in lambda: post.predict(T[:rows]), lambda: post.update(T[:2], Y[:2]):
        with pytest.raises(ValueError, match="Pass offset for the new rows"):
            leave_out()


@pytest.mark.parametrize(
    ("pack", "unpack", "said"),
    [
        (dict, lambda d: d, r"Pass d\['offset'\]"),
        (Pair, Pair._asdict, r"Pass d\.offset"),
        (Record, lambda d: {"x": d.x, "y": d.y, "offset": d.offset}, r"Pass d\.offset"),
        (
            lambda **columns: pd.DataFrame(columns),
            lambda d: {name: d[name].values for name in d},
            "d lacks the column 'offset'",
        ),
    ],
)
def test_a_per_row_entry_that_is_left_out_is_named(pack, unpack, said):
    post = exact(lambda d: line(**unpack(d)), pack(x=T, y=Y, offset=OFFSET))
    found = post.predict(pack(x=T[:2], offset=OFFSET[:2])).mean["y"]
    np.testing.assert_allclose(found, slope(T, Y - OFFSET) * T[:2] + OFFSET[:2])
    with pytest.raises(ValueError, match=said):
        post.predict(pack(x=T[:2]))


def test_an_argument_that_shifts_the_observations_is_needed_only_with_them():
    def model(x, y=None, baseline=0.0):
        line(x, None if y is None else y - baseline)

    post = exact(model, T, Y, OFFSET)
    assert post.predict(T[:1]).mean["y"] == pytest.approx(slope(T, Y - OFFSET) * T[0])
    with pytest.raises(ValueError, match="Pass baseline for the new rows"):
        post.update(T, Y)


def test_an_argument_with_its_rows_on_another_axis_is_not_taken_over():
    def model(x, y=None, offsets=(0.0, 0.0)):
        line(x, y, offsets[0] + offsets[1])

    with pytest.raises(ValueError, match="If offsets has an entry for each row, pass it"):
        exact(model, T, Y, [OFFSET, T]).predict(T[::-1])


def test_two_sites_take_new_rows_in_different_numbers():
    def model(parts):
        w = sample("w", dist.Normal(0, 5))
        for k, (x, y) in enumerate(parts):
            sample(f"y{k}", dist.Normal(w * x), obs=y)

    parts = list(zip(*(np.split(x, [10, 20, 21]) for x in (T, Y)), strict=True))
    assert exact(model, parts[:2]).update(parts[2:]).mean["w"] == pytest.approx(slope(T, Y))


def test_a_model_of_fixed_size_takes_new_rows_of_that_size():
    post = exact(lambda x, y: line(x.reshape(30), y), T, Y).update(T[::-1], Y)
    assert post.mean["w"] == pytest.approx(slope(np.r_[T, T[::-1]], np.r_[Y, Y]))
    with pytest.raises(ValueError, match=BATCH_BOUND):
        exact(lambda x, y: line(x.reshape(30) - x.mean(), y), T, Y).update(T + 1, Y)


def test_a_new_frame_may_hold_its_numbers_in_another_type():
    post = exact(lambda d, y=None: line(d["x"].to_numpy(), y), pl.DataFrame({"x": T}), Y)
    assert post.predict(pl.DataFrame({"x": [2]})).mean["y"] == pytest.approx(2 * slope(T, Y))


def test_transformed_observations_may_be_left_out():
    post = exact(lambda x, n=None: line(x, None if n is None else np.log1p(n)), T, GROUP)
    assert post.predict(T[:1]).mean["y"] == pytest.approx(slope(T, np.log1p(GROUP)) * T[0])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_setting_as_long_as_the_rows_by_chance_carries_over(rows):
    def model(x, y=None, powers=(0,)):
        w = sample("w", dist.Normal().expand([len(powers)]))
        sample("y", dist.Normal(x[:, None] ** np.array(powers) @ w), obs=y)

    powers = (1, 2)[:rows]
    post = exact(model, T[:rows], Y[:rows], powers).update(T[rows:], Y[rows:])
    np.testing.assert_allclose(post.mean["w"], exact(model, T, Y, powers).mean["w"])


def test_rows_may_get_their_own_value_of_a_setting():
    post = exact(line, T, Y, offset=1.0)
    found = post.predict(T[:3], offset=OFFSET[:3]).mean["y"]
    np.testing.assert_allclose(found, slope(T, Y - 1) * T[:3] + OFFSET[:3])


def test_a_sound_model_is_no_longer_run_from_the_third_batch():
    post = exact(lambda d: line(d.x, d.y), Pair(T, Y))
    for i in range(2):
        post = post.update(Pair(T[i], Y[i]))
    traced = []

    def listen(event, *_, **__):
        traced.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    post.update(Pair(T[2], Y[2]))
    quiet = not traced
    post.update(Pair(T[:2], Y[:2]))
    jax.monitoring.unregister_event_duration_listener(listen)
    assert quiet
    assert traced


def test_a_pseudo_observation_counts_once_if_the_model_refuses_made_up_data():
    def model(share, y):
        if (share > 1).any():
            raise ValueError("a share is at most 1")
        w = sample("w", dist.Normal())
        sample("anchor", dist.Normal(w), obs=0.0)
        sample("y", dist.Normal(w * share), obs=y)

    post = exact(model, [1.0, 0.5], Y[:2]).update([1.0], Y[2:3])
    assert post.std["w"] ** -2 == pytest.approx(1 + 1 + 2.25)


def test_a_setting_may_be_a_dict_whose_keys_cannot_be_sorted():
    def model(x, options, y=None):
        line(x * options["factors"][2], y)

    post = exact(model, T, {"factors": {2: 3.0, "2": 1.0}}, Y)
    assert post.predict([2.0]).mean["y"] == pytest.approx(
        exact(line, 3 * T, Y).predict([6.0]).mean["y"]
    )
