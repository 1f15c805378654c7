"""Pickles of the first release, commit 6374487, against the values that it computed."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from ppl_inference import Check, GraphFit, Posterior, Structure, exact, load
from ppl_models import linear_regression

from . import cases

FOLDER = Path(__file__).with_name("format_1")
ANSWERS = json.loads((FOLDER / "answers.json").read_text())


def fixture_file(name):
    return FOLDER / f"{name}.pickle"


def opened(name):
    return pickle.loads(fixture_file(name).read_bytes())


@pytest.mark.parametrize("name", cases.NAMES)
def test_it_gives_the_answers_of_the_first_release(name):
    result = opened(name)
    assert isinstance(result, GraphFit if name in cases.GRAPHS else Posterior)
    cases.assert_as_recorded(name, cases.answers(name, result), ANSWERS[name])


@pytest.mark.parametrize("name", ["default_prior", "wrapped", "record", "nuts", "factor"])
def test_it_can_be_saved_in_the_present_format(name, tmp_path):
    opened(name).save(tmp_path / "new.npz")
    result = load(tmp_path / "new.npz", cases.users_model(name))
    cases.assert_as_recorded(name, cases.answers(name, result), ANSWERS[name])


def test_once_saved_it_refuses_another_model(tmp_path):
    opened("nuts").save(tmp_path / "new.npz")
    with pytest.raises(ValueError, match="not the model"):
        load(tmp_path / "new.npz", lambda group, X, y: cases.multilevel(group, 2 * X, y))


@pytest.mark.parametrize(
    ("name", "kind"), [("structure", Structure), ("check", Check), ("graph_check", Check)]
)
def test_checks_and_structures_open_too(name, kind):
    assert type(opened(name)) is kind
    assert repr(opened(name)) == ANSWERS[name]["text"]


def test_the_check_of_a_graph_holds_the_graph():
    assert type(opened("graph_check").result) is GraphFit


def test_a_check_holds_its_result_and_its_chains():
    check = opened("check")
    np.testing.assert_allclose(check.result.mean["w"], ANSWERS["plain"]["mean w"], rtol=1e-12)
    np.testing.assert_array_equal(check.to_arviz().posterior["w"], check.chains.draws["w"])


@pytest.mark.parametrize("first", ["streamed", "graph_check"])
def test_a_fresh_process_needs_nothing_but_pickle(first):
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    command = [sys.executable, "-c", code, os.fspath(fixture_file(first))]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed.startswith(("Posterior by exact (streamed)", "Check: "))


def test_a_stream_goes_on_as_if_it_had_been_fitted_today():
    streamed, sampled = opened("streamed_and_sampled")
    design = np.arange(12.0).reshape(6, 2) ** 2
    wanted = exact(linear_regression, design, np.arange(6.0), **cases.KNOWN, intercept=False)
    found = streamed.update(design[5], 5.0)
    np.testing.assert_allclose(found.mean["w"], wanted.mean["w"], rtol=1e-11)
    np.testing.assert_allclose(found.cov("w"), wanted.cov("w"), rtol=1e-11)
    assert found.log_evidence == pytest.approx(wanted.log_evidence, rel=1e-11)
    np.testing.assert_allclose(
        sampled.predict(design).mean["y"], wanted.predict().mean["y"], atol=0.4
    )


def test_it_keeps_its_priors_of_linear_regression():
    """The default, `prior_scale` and `prior_precision`, which then counted in noise sds."""
    design = np.cos(np.arange(36.0).reshape(12, 3) ** 2)
    y = design @ [1, 2, 3] + np.sin(np.arange(12.0) ** 2)
    for post, elpd, interval in opened("regression_priors"):
        post = pickle.loads(pickle.dumps(post))
        assert post.loo().elpd == pytest.approx(elpd, rel=1e-12)
        found = post.update(design[10:], y[10:]).predict(design).interval()["y"]
        np.testing.assert_allclose(found, interval, rtol=1e-10)


def test_a_fit_on_xarray_takes_further_rows():
    post, rows = opened("xarray"), cases.LATER
    found = post.update(
        xr.DataArray(cases.X[rows], dims=["t", "f"]), xr.DataArray(cases.Y[rows], dims="t")
    )
    precision = cases.X.T @ cases.X + np.eye(3) / 9
    np.testing.assert_allclose(found.mean["w"], np.linalg.solve(precision, cases.X.T @ cases.Y))
