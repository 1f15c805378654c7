import shutil
import warnings
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from diagnostics.cases import NOISE, from_draws, line, line_data, line_draws
from playwright.sync_api import sync_playwright

from ppl_inference import cross_check, exact, learn_graph, plots, report
from ppl_inference.diagnostics.criticism import (
    Criticism,
    fit_findings,
    sampler_findings,
)
from ppl_inference.diagnostics.report import Plot
from ppl_inference.graphs.report import graph_findings
from ppl_models import linear_regression, smooth_signals

NAMES = ["<script>", "a/b", "$x^$", "気温"]
X, Y = line_data(200, 4)
FRAME = pd.DataFrame(X, columns=NAMES)
HEAVY = X.sum(1) + 0.3 * np.random.default_rng(1).standard_t(2.5, 200)
PAGES = ["clean", "heavy", "wrong", "graph", "models"]


@pytest.fixture(scope="module")
def graph():
    rng = np.random.default_rng(0)
    readings = rng.normal(size=(80, 6)).cumsum(1)
    readings[3, 2] = np.nan
    return learn_graph(smooth_signals, pd.DataFrame(readings, columns=[*NAMES, "e", "f" * 90]))


@pytest.fixture(scope="module")
def pages(tmp_path_factory, graph):
    folder, settings = (
        tmp_path_factory.mktemp("reports"),
        dict(matplotlib.rcParams.copy().find_all("svg|font|text")),
    )
    clean = exact(line, FRAME, Y)
    wrong = from_draws(line, (FRAME, Y), {"w": line_draws(X, Y)["w"] + 0.02})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", RuntimeWarning)
        report(clean, folder / "clean.html", title="</title><script>")
        report(exact(line, FRAME, HEAVY), folder / "heavy.html")
        report(cross_check(wrong, line_draws(X, Y, seed=1)), folder / "wrong.html")
        report(graph, folder / "graph.html")
        models = dict(zip(NAMES, [exact(line, X[:, : k + 1], Y) for k in range(4)], strict=True))
        report(models, folder / "models.html", check=False)
    assert settings == dict(matplotlib.rcParams.find_all("svg|font|text"))
    return folder


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_works_offline_and_shows_names_as_text(pages, browser, name):
    page, requests, errors = browser.new_page(viewport={"width": 390, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((pages / f"{name}.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert not errors
    assert page.locator("script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    decode = """Promise.all([...document.querySelectorAll("image")].map(async element => {
        const image = new Image(); image.src = element.href.baseVal; await image.decode();
        return image.naturalWidth; }))"""
    assert all(page.evaluate(decode))
    assert all(svg.bounding_box()["height"] > 80 for svg in page.locator("figure > svg").all())
    for place in "tbody", "svg text":
        text = " ".join(page.locator(place).all_text_contents())
        assert all(label in text for label in NAMES), place
    page.close()


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("clean", "Computation right, no misfit found"),
        ("heavy", "Computation right, model misfit"),
        ("wrong", "Computation wrong, no misfit found"),
        ("graph", "Computation not cross-checked"),
        ("models", "“気温” predicts best"),
    ],
)
def test_the_headline_separates_computation_from_fit(pages, name, headline):
    assert f"<h1>{headline}" in (pages / f"{name}.html").read_text(encoding="utf-8")


def flagged(post):
    return {f.topic for f in fit_findings(Criticism.of(post)) if f.status != "ok"}


def test_each_kind_of_misfit_is_named():
    noise, mean = np.random.default_rng(2).normal(size=200), X.sum(1)
    far = np.vstack([40 * X[:1], X[1:]])
    cases = {
        "Calibration (LOO-PIT)": (X, mean + 0.6 * NOISE * noise),
        "Outliers": (X, mean + NOISE * noise + 4 * (np.arange(200) == 5)),
        "Predictive check": (X, mean + 0.02 * (mean**2 - mean.var()) + 0.7 * NOISE * noise),
        "Influential rows": (far, far.sum(1) + NOISE * noise),
        "Prior and data": (X, 12 * mean + NOISE * noise),
    }
    for topic, data in cases.items():
        assert topic in flagged(exact(line, *data)), topic


def test_well_specified_models_read_clean():
    assert not any(flagged(exact(line, *line_data(200, 4, seed))) for seed in range(10))
    assert not flagged(exact(linear_regression, X, 1e3 * Y, prior_scale=np.inf))


def test_hidden_readings_tell_gaussian_signals_from_spiky_ones():
    rng = np.random.default_rng(3)
    for steps, status in [(rng.normal(size=(400, 8)), "ok"), (rng.standard_t(2, (400, 8)), "fail")]:
        assert next(graph_findings(learn_graph(smooth_signals, steps.cumsum(1)))).status == status


def test_a_streamed_posterior_says_what_was_not_tested(tmp_path):
    streamed = exact(line, X[:99], Y[:99]).update(X[99:], Y[99:])
    text = report(streamed, tmp_path / "new" / "page.html").read_text(encoding="utf-8")
    assert "Computation not cross-checked, model fit not tested" in text


def test_the_network_uses_coordinates_by_node(graph):
    places = pd.DataFrame({"x": range(6), "y": range(10, 16)}, index=graph.nodes)
    drawn = plots.network(graph, places[::-1]).axes[0].collections[-1].get_offsets()
    np.testing.assert_array_equal(drawn, places)
    with pytest.raises(ValueError, match="no entry for the node '<script>'"):
        plots.network(graph, places[1:])


def test_a_graph_without_edges_is_drawn(graph, tmp_path):
    empty = replace(graph, laplacian=0 * graph.laplacian, stability=0 * graph.laplacian)
    assert "0 edges" in report(empty, tmp_path / "page.html").read_text(encoding="utf-8")


def test_results_display_in_a_terminal_and_a_notebook():
    post = exact(line, FRAME, Y)
    check = cross_check(post, line_draws(X, Y))
    assert "w[<script>]" in repr(post)
    assert "agree" in repr(check)
    for html in post._repr_html_(), check._repr_html_(), plots.estimates(post)._repr_html_():
        assert "w[&lt;script&gt;]" in html
        assert "<script>" not in html


def test_a_fallback_to_plain_nuts_calls_no_site_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("ppl_inference.diagnostics.report.plot", lambda *_: Plot("", "", ""))
    closed = exact(line, X[:15], Y[:15])
    post = from_draws(line, (X[:15], Y[:15]), line_draws(X[:15], Y[:15], (2, 100)))
    post = replace(post, structure=closed.structure.sampling(["w"], "it was misread"))
    page = report(post, tmp_path / "nuts.html", check=False).read_text()
    assert ">sampled: it was misread" in page and ">exact" not in page
    assert "exact" not in repr(post) + post._repr_html_()
    assert ">exact" in report(closed, tmp_path / "exact.html", check=False).read_text()


@pytest.mark.parametrize("k", [-0.3, 0.9])
def test_the_proposals_pareto_k_is_shown_without_alarm(k):
    post = from_draws(line, (X, Y), line_draws(X, Y))
    solution = replace(post.solution, chains=replace(post.solution.chains, pareto_k=k))
    post = replace(post, solution=solution)
    *_, finding = sampler_findings(post, post.summary(sites="w"))
    assert finding.status == "ok"
    for text in (finding.text, repr(post)):
        assert f"{k:.2f}" in text and ("harmless" in text) == (k > 0.7)
