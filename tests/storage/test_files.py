"""`save` and `load`, and pickles, for every kind of result."""

import copy
import io
import json
import pickle
import re
import warnings
import zipfile
from functools import cache, partial
from pathlib import Path

import cloudpickle
import networkx as nx
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

from ppl_inference import cross_check, exact, learn_graph, load, report
from ppl_models import graph_factor_analysis, linear_regression, log_degree, smooth_signals

from . import cases
from .cases import X, Y

FIXTURES = sorted(Path(__file__).parent.glob("format_[2-9]/*.[np]*"))
PRIOR_SD = np.array([1.0])


@cache
def made(name):
    with warnings.catch_warnings(action="ignore"):  # the chains are too short to mix
        return cases.make(name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


def line(x, y=None):
    sample("y", dist.Normal(x * sample("w", dist.Normal(0, PRIOR_SD[0]))), obs=y)


class Names(pickle.Unpickler):
    """Lists the globals that a pickle names."""

    def __init__(self, stored):
        super().__init__(io.BytesIO(stored))
        self.found = set()

    def find_class(self, module, name):
        self.found.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_file_and_a_pickle_answer_as_the_result_did(name, path):
    result, lazy = made(name), name in cases.GRAPHS and name.startswith("dask")
    with warnings.catch_warnings(record=True, action="always") as said:
        result.save(path)
    assert [(w.filename, "in Dask" in str(w.message)) for w in said] == [(__file__, True)] * lazy
    loaded = load(path, cases.users_model(name))
    assert type(loaded) is type(result)
    wanted = cases.answers(name, result)
    found = cases.answers(name, loaded, lazy_rows=False)
    cases.assert_same(found, {k: wanted[k] for k in found} if lazy else wanted, 1e-13)
    with np.load(path, allow_pickle=False) as members:
        assert not re.search(rb"ppl_inference|ppl_models", members["metadata.json"])
        assert all(members[key] is not None for key in members)

    unpickled = (names := Names(pickle.dumps(result))).load()
    assert lazy or {n for n in names.found if n.startswith("ppl_")} == {"ppl_inference.restore"}
    if name in cases.POSTERIORS:
        np.testing.assert_array_equal(unpickled.mean["w"], result.mean["w"])
    else:
        pd.testing.assert_frame_equal(unpickled.edges, result.edges)


@pytest.mark.parametrize("file", FIXTURES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_what_was_stored_earlier_still_gives_its_answers(file):
    name, wanted = file.stem, json.loads(file.with_name("answers.json").read_text())[file.stem]
    if file.suffix == ".pickle":
        result = pickle.loads(file.read_bytes())
    else:
        result = load(file, cases.users_model(name))
    if name in cases.GRAPHS and name.startswith("dask"):
        del wanted["signals"], wanted["readings"]
    cases.assert_as_recorded(name, cases.answers(name, result, lazy_rows=False), wanted)
    if cases.users_model(name) and file.suffix == ".npz":
        np.testing.assert_allclose(load(file).mean["w"], wanted["mean w"], rtol=1e-9)


@pytest.mark.parametrize("name", ["areal", "forgotten", "wrapped", "table", "fit", "nuts"])
def test_without_its_model_a_posterior_can_be_read(name, path):
    post = made(name)
    post.save(path)
    bare = pickle.loads(pickle.dumps(load(path)))
    sites = [site for site in post.mean if site != "ratio"]  # it is not linear
    assert list(bare.mean) == sites
    assert (repr(bare), bare.log_evidence) == (repr(post), post.log_evidence)
    pd.testing.assert_frame_equal(bare.summary(), post.summary(sites=sites), rtol=1e-12)
    draws, wanted = bare.sample(7, seed=3), post.sample(7, seed=3)
    for site in sites:
        np.testing.assert_allclose(draws[site], wanted[site], rtol=1e-12, atol=1e-14)
        np.testing.assert_allclose(bare.cov(site), post.cov(site), rtol=1e-12, atol=1e-14)

    rows = cases.POSTERIORS[name].rows(cases.LATER)
    uses = [bare.predict, bare.loo, partial(bare.update, *rows), partial(bare.forget, 0.5)]
    uses += [partial(bare.loo, *rows), partial(cross_check, bare), bare.to_arviz]
    uses += [partial(report, bare, path.with_suffix(".html"))]
    if "ratio" in post.mean:
        uses += [lambda: bare.std["ratio"], partial(bare.summary, sites="ratio")]
    for use in uses:
        with pytest.raises(ValueError, match=r"load\(path, model=\.\.\.\)"):
            use()

    bare.save(path)
    whole = load(path, cases.users_model(name))
    np.testing.assert_allclose(whole.predict(*rows).std["y"], post.predict(*rows).std["y"])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_model_that_differs_is_refused(streamed, path, monkeypatch):
    post = exact(line, X[:, 0], Y)
    post = post.update(X[:, 1], Y) if streamed else post
    monkeypatch.setitem(globals(), "PRIOR_SD", np.array([3.0]))
    post.save(path)  # this stores the model as it was fitted
    for other in (line, lambda x, y: line(2 * x, y), cases.multilevel, linear_regression):
        with pytest.raises(ValueError, match=r"model= is not the model that .*result\.npz"):
            load(path, other)
    with pytest.raises(TypeError, match="model="):
        load(path, "line")
    monkeypatch.undo()
    assert load(path, line).predict([2.0]).std["y"] == post.predict([2.0]).std["y"]


def written(mean, name="model", **constants):
    """A model with this expression for its mean, as a user's own module would hold it."""
    space = {"sample": sample, "dist": dist, "np": np, **constants}
    body = f"w = sample('w', dist.Normal()); sample('y', dist.Normal({mean}), obs=y)"
    exec(f"def {name}(x, y=None): {body}", space)
    return space[name]


CAPPED = "w * np.minimum(x, {})"


@pytest.mark.parametrize("fitted", [CAPPED.format(11), CAPPED.format("CAP")])
def test_a_change_beyond_the_fitted_rows_is_refused_under_any_names(fitted, path):
    post = exact(written(fitted, CAP=11), X[:, 0], Y)
    post.save(path)
    for name in ("model", "renamed"):
        for cap in ("20", "CAP", "LIMIT"):
            with pytest.raises(ValueError, match="not the model"):
                load(path, written(CAPPED.format(cap), name, CAP=20, LIMIT=20))
        for cap in ("11.0", "CAP", "LIMIT"):
            same = load(path, written(CAPPED.format(cap), name, CAP=11, LIMIT=11))
            assert same.predict([18.0]).mean["y"] == pytest.approx(11 * post.mean["w"])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_model_that_differs_in_one_tail_of_the_posterior_is_refused(sign, path):
    x = np.full(3, sign)
    exact(written("w * x"), x, np.ones(3)).save(path)  # w is 1.5 sds from zero
    with pytest.raises(ValueError, match="not the model"):
        load(path, written("abs(w) * x" if sign > 0 else "-abs(w) * x"))


def test_a_built_in_model_may_be_given_but_no_other(path):
    bound = cases.POSTERIORS["bound"].model
    wider, own = partial(bound, prior_scale=[1, 2, 4]), cases.around_the_default
    masked = partial(graph_factor_analysis, forbidden=nx.Graph(["ae"]))
    for name, right, wrong in [
        ("bound", [bound], [linear_regression, wider, own]),
        ("plain", [linear_regression], [bound, log_degree, own]),
        ("smooth", [smooth_signals, partial(smooth_signals, degree=2)], [log_degree]),
        ("factor", [masked], [partial(graph_factor_analysis, degree=3)]),
        ("graph_posterior", [graph_factor_analysis], [partial(graph_factor_analysis, scale=3.0)]),
    ]:
        made(name).save(path)
        assert all(type(load(path, model)) is type(made(name)) for model in right)
        for model in wrong:
            with pytest.raises(ValueError, match="Leave model= out"):
                load(path, model)


def test_what_changed_in_place_since_the_fit_is_not_stored_as_fitted(path):
    scale = np.ones(3)
    post = exact(partial(linear_regression, prior_scale=scale, noise_scale=1.0), X, Y)
    scale[0] = 5
    with pytest.raises(ValueError, match="changed since the fit"):
        post.save(path)
    with pytest.raises(ValueError, match="changed since the fit"):
        pickle.loads(pickle.dumps(post)).update(X, Y)

    design = cases.noise(60_000, 10)
    post = exact(linear_regression, design, design[:, 0] + cases.noise(60_000, seed=999))
    shallow, deep = copy.copy(post), copy.deepcopy(post)
    design[0, 0] += 1
    post.save(path)
    for other in (load(path), pickle.loads(pickle.dumps(post)), shallow):
        np.testing.assert_array_equal(other.mean["w"], post.mean["w"])
        with pytest.raises(ValueError, match="X was changed in place"):
            other.loo()
    assert deep.predict().mean["y"].shape == (60_000,)


def test_a_stream_keeps_the_prior_of_all_its_rows_across_restarts(path):
    post = exact(linear_regression, X[:0], Y[:0])
    for start in (0, 2, 4):
        post.save(path)
        post = load(path).update(X[start : start + 2], Y[start : start + 2])
        whole = exact(linear_regression, X[: start + 2], Y[: start + 2])
        np.testing.assert_allclose(post.mean["w"], whole.mean["w"], rtol=1e-9)


def test_cloudpickle_carries_a_local_model():
    post = exact(lambda x, y=None: line(2 * x, y), X[:, 0], Y)
    found = pickle.loads(cloudpickle.dumps(post)).predict([1.0])
    assert found.mean["y"] == post.predict([1.0]).mean["y"]


@pytest.mark.parametrize(
    "labels",
    [
        pd.MultiIndex.from_tuples([("n", 1), ("n", 2), ("s", 1), ("s", 2), ("w", 1)]),
        pd.date_range("2024-03-29", periods=5, tz="Europe/Paris"),
        pd.Index([1, "1", 2.5, frozenset([3]), b""], dtype=object),
    ],
)
def test_a_graph_keeps_its_labels_and_its_masks(labels, path):
    signals = cases.SIGNALS.set_axis(labels, axis=1)
    graph = learn_graph(log_degree, signals, forbidden=nx.Graph([tuple(labels[:2])]), degree=2)
    graph.save(path)
    loaded = load(path)
    assert list(map(repr, loaded.nodes)) == list(map(repr, graph.nodes))
    pd.testing.assert_frame_equal(loaded.with_stability(1).edges, graph.with_stability(1).edges)
    np.testing.assert_array_equal(
        loaded.denoise(signals.iloc[:5, ::-1]).mean["readings"],
        graph.denoise(signals[:5]).mean["readings"],
    )


def test_a_graph_says_what_its_file_leaves_out(path):
    labels = [object() for _ in range(5)]
    graph = learn_graph(log_degree, cases.SIGNALS.set_axis(labels, axis=1), degree=2)
    with pytest.warns(UserWarning, match="nodes holds objects of your own"):
        graph.save(path)
    assert list(map(repr, load(path).edges["source"])) == list(map(repr, graph.edges["source"]))

    with pytest.warns(UserWarning, match="in Dask"):
        made("dask_graph").save(path)
    for use in (np.asarray, lambda rows: rows[0], lambda rows: rows.compute()):
        with pytest.raises((ValueError, AttributeError), match=r"Give rows to \.denoise"):
            use(load(path).signals)


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    metadata = json.loads(members["metadata.json"])
    change(metadata, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"metadata.json": json.dumps(metadata)}).items():
            archive.writestr(name, content)


def test_damage_anywhere_is_refused_or_harmless(path):
    made("plain").save(path)
    whole, wanted = path.read_bytes(), made("plain").mean["w"]
    for end in range(0, len(whole), 211):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"truncated or damaged.*save the result again"):
            load(path)
    refusals = []
    for at in range(0, len(whole), 23):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            np.testing.assert_array_equal(load(path).mean["w"], wanted)
        except ValueError as error:  # the others are in such places as a member's date
            refusals.append(str(error))
    assert len(refusals) > 0.8 * len(whole) / 23
    assert all(re.search("damaged|not a result", message) for message in refusals)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m.update(format=4), "format 4 by a later release.*Upgrade"),
        (lambda m, _: m.update(format="two"), "damaged"),
        (lambda m, _: m.pop("closed_form"), "damaged"),
        (lambda m, _: m["model"].update(name="no.such_model"), "damaged"),
        (lambda m, _: m.update(method={"$": "no.such_class"}), "damaged"),
        (lambda _, members: members.pop("closed_form/data/counts.npy"), "damaged"),
    ],
)
def test_other_metadata_are_refused(change, message, path):
    made("plain").save(path)
    rewritten(path, change)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_foreign_files_and_newer_pickles_are_refused(path):
    np.savez(path, w=np.ones(3), objects=np.array([{}]))
    with pytest.raises(ValueError, match="not a result of numpyro-exact"):
        load(path)
    path.write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="not a result of numpyro-exact"):
        load(path)
    path.write_bytes(pickle.dumps(made("plain")))
    with pytest.raises(ValueError, match=r"is a pickle.*pickle\.load"):
        load(path)
    with pytest.raises(ValueError, match="is a directory"):
        load(path.parent)
    with pytest.raises(FileNotFoundError):
        load(path.with_name("absent"))
    restore, (metadata, *rest) = made("plain").__reduce__()
    with pytest.raises(ValueError, match="format 4 by a later release"):
        restore(metadata | {"format": 4}, *rest)


@pytest.mark.parametrize("error", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(error, path, monkeypatch):
    made("plain").save(path)
    before = path.read_bytes()

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(type(error)):
        made("wide").save(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_save_keeps_the_name_the_permissions_and_a_link(tmp_path):
    file, link = tmp_path / "no suffix", tmp_path / "link"
    made("plain").save(str(file))
    file.chmod(0o600)
    link.symlink_to(file)
    made("wide").save(link)
    assert link.is_symlink()
    assert (file.stat().st_mode & 0o777, load(file).mean["w"].shape) == (0o600, (40,))
    with pytest.raises(FileNotFoundError, match="create the folder"):
        made("plain").save(tmp_path / "absent" / "result.npz")
    with pytest.raises(ValueError, match="no plain file"):
        made("plain").save(tmp_path)
