"""What holds across the package: imports, precision, threads, and the manual's code."""

import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import MCMC, NUTS
from oracle import by_mpmath

import ppl_inference
from ppl_inference import exact, fit
from ppl_models import linear_regression

ROOT = Path(__file__).parents[1]
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(20, 2)), rng.normal(size=20)


def regression(X, y, noise=0.3):
    w = sample("w", dist.Normal().expand([X.shape[1]]))
    sample("y", dist.Normal(X @ w, noise or sample("noise", dist.HalfNormal())), obs=y)


def test_importing_is_light_goes_one_way_and_changes_no_global_state():
    code = """
import sys, warnings, jax, numpy, numpyro, ppl_models
assert not any(name.startswith("ppl_inference") for name in sys.modules)
import ppl_inference
assert not {"pandas", "networkx", "matplotlib", "arviz_base", "dask"} & set(sys.modules)
exact = ppl_inference.exact
assert not {"pandas", "scipy.optimize", "ppl_inference.graphs"} & set(sys.modules)
before = list(warnings.filters), numpy.geterr(), numpy.random.get_state()[1].tolist()
exact(ppl_models.linear_regression, [1, 2, 4, 5, 7], [1, 3, 2, 5, 6]).predict([3]).std["y"]
assert before == (warnings.filters, numpy.geterr(), numpy.random.get_state()[1].tolist())
assert jax.numpy.ones(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    for source in (ROOT / "ppl_models").glob("*.py"):
        assert not re.search(r"(from|import) (ppl_)?inference", source.read_text())


def test_every_public_name_loads_and_is_in_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text()
    for name in ppl_inference.__all__:
        assert getattr(ppl_inference, name).__doc__
        assert f"`{name}" in page


@pytest.mark.parametrize("closed_over", [False, True])
def test_float64_on_arrays_that_nuts_has_seen_in_float32(closed_over):
    design, y = X.copy(), Y.copy()
    model, args = (lambda: regression(design, y), ()) if closed_over else (regression, (design, y))
    mcmc = MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    post = exact(model, *args)
    mean, cov, evidence = by_mpmath(np.zeros(2), np.eye(2), X, 0.09 * np.eye(20), Y)
    np.testing.assert_allclose(post.mean["w"], mean, rtol=1e-13)
    np.testing.assert_allclose(post.cov("w"), cov, rtol=1e-12)
    np.testing.assert_allclose(post.predict().mean["y"], X @ mean, rtol=1e-12)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-11)
    again = MCMC(NUTS(model), num_warmup=5, num_samples=5, progress_bar=False)
    again.run(jax.random.key(0), *args)
    np.testing.assert_array_equal(again.get_samples()["w"], mcmc.get_samples()["w"])


@pytest.mark.parametrize("noise", [0.3, None])
def test_data_changed_in_place_give_the_new_answer(noise):
    design, y = X.copy(), Y.copy()
    calls = [(regression, design, y, noise), (lambda: regression(design, y, noise),)]
    before = [fit(*call).mean["w"] for call in calls]
    design *= 2
    y[0] = 5
    wanted = fit(regression, design.copy(), y.copy(), noise).mean["w"]
    for call, old in zip(calls, before, strict=True):
        np.testing.assert_allclose(fit(*call).mean["w"], wanted, rtol=1e-9)
        assert abs(old - wanted).max() > 0.01


def test_a_large_array_changed_after_the_fit_is_noticed():
    design = rng.normal(size=(60_000, 10))
    post = exact(linear_regression, design, design[:, 0] + rng.normal(size=60_000))
    design[31_234, 3] += 1
    with pytest.raises(ValueError, match="X was changed in place"):
        post.loo()


def test_threads_give_the_same_results_and_nothing_is_compiled():
    def job(k):
        post = exact(linear_regression, X + k, Y * k)
        for x, y in zip(X[:4], Y, strict=False):
            post = post.update(x, y)
        return np.append(post.predict(X).std["y"], fit(regression, X * k, Y, None).mean["w"])

    alone, events = [job(k) for k in range(1, 9)], []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(job, range(1, 9)))
    jax.monitoring.unregister_event_duration_listener(listen)
    np.testing.assert_array_equal(together, alone)
    assert events
    assert not [event for event in events if "backend_compile" in event]


def test_a_model_parameter_named_like_a_backends_keyword_is_refused():
    with pytest.raises(TypeError, match=r"parameter named 'seed'.*partial"):
        exact(lambda seed: regression(X, Y), 1)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page, elsewhere, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    assert len(runpy.run_path(str(script), run_name="__main__")) > 8  # it defined something


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(script, elsewhere, capsys):
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed
    assert "disagree" not in printed
    assert "inconclusive" not in printed
    assert script.name != "quickstart.py" or printed.count("agree") >= 2
