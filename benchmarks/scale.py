"""Dask, growth with size, size limits, repeated calls, the smaller calls, and importing."""

import gc
import json
import resource
import subprocess
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
from measure import fresh, peak_mb, process_peak_mb, row, run_sections, seconds, table, warm
from problems import reference as suite
from regression import data
from scipy import sparse

import ppl_inference as ppl
from ppl_models import GraphNormal, linear_regression, smooth_signals


def partitions():
    import dask.array as da
    from distributed import Client, LocalCluster

    def generated(rows):
        rng = da.random.default_rng(0)
        X = rng.random((rows, 50), chunks=(100_000, 50))
        return X, X @ np.arange(50.0) + rng.standard_normal(rows, chunks=100_000)

    table("Dask, 2 workers of 1.5 GB", "Result")
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1.5GB"}
    with (
        LocalCluster(**options, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        X, y = generated(20_000_000)
        ours = seconds(lambda: ppl.exact(linear_regression, X, y))
        row("8 GB, `exact`, first call, s", ours)
        row("Largest worker, MB", max(client.run(_worker_peak_mb).values()))
        row(
            "`dask.array.linalg.lstsq` ÷ ours",
            seconds(lambda: da.linalg.lstsq(X, y)[0].compute()) / ours,
        )
        X, y = generated(1_000_000)
        split, whole = (
            ppl.exact(linear_regression, X, y),
            ppl.exact(linear_regression, X.compute(), y.compute()),
        )
        row(
            "Gap to the in-memory fit at 400 MB, in sds",
            float(abs((split.mean["w"] - whole.mean["w"]) / whole.std["w"]).max()),
        )


def _worker_peak_mb():
    import psutil

    with open(f"/proc/{psutil.Process().pid}/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) / 1e3


def smoother(laplacian, y):
    field = numpyro.sample("level", dist.Normal(0, 10)) + numpyro.sample(
        "f", GraphNormal(laplacian)
    )
    numpyro.sample("y", dist.Normal(field, 0.5), obs=y)


def grid(side):
    path = sparse.eye_array(side, k=1) + sparse.eye_array(side, k=-1)
    y = np.random.default_rng(0).normal(size=side**2)
    return sparse.csgraph.laplacian(sparse.kronsum(path, path)).tocsr(), y


def groups(count):
    rng = np.random.default_rng(0)
    group = np.arange(10 * count) % count
    return np.ones((len(group), 1)), {"u": group}, rng.normal(rng.normal(size=count)[group]), True


def smooth_grid():
    call = grid(317)
    print(json.dumps([seconds(lambda: ppl.exact(smoother, *call).sample(100)), process_peak_mb()]))


def growth():
    jobs = {
        "`exact`, rows from 200,000 (30 columns)": (
            10,
            lambda k: (ppl.exact, linear_regression, *data(200_000 * k, 30)),
        ),
        "`exact`, columns from 200 (20,000 rows)": (
            100,
            lambda k: (ppl.exact, linear_regression, *data(20_000, 200 * k)),
        ),
        "`exact`, columns from 5,000 (200 rows)": (
            10,
            lambda k: (ppl.exact, linear_regression, *data(200, 5000 * k)),
        ),
        "`fit`, groups from 1,000": (10, lambda k: (ppl.fit, suite.multilevel, *groups(1000 * k))),
        "`exact`, grid nodes from 10,000": (
            32,
            lambda k: (ppl.exact, smoother, *grid(int(100 * k**0.5))),
        ),
    }
    table("Ten times the size", "Time ×", "Operations ×", "Peak memory ×")
    for name, (expected, make) in jobs.items():
        found = []
        for factor in (1, 10):
            backend, *call = make(factor)
            found.append([warm(lambda: backend(*call), 2), peak_mb(lambda: backend(*call))])
        time, memory = np.divide(found[1], found[0])
        row(name, time, expected, memory)
    table("100,489-node grid, known scales", "Seconds", "Peak, MB")
    row("Mean and 100 draws, in a fresh process", *fresh(__file__, "smooth_grid"))


def refusals():
    """Run under a 4 GB cap on the data segment."""
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)
    huge, small = (
        np.broadcast_to(1.0, (20_000, 20_000)),
        ppl.exact(linear_regression, *data(20, 20_000)),
    )
    jobs = {
        "latent entries": lambda: ppl.exact(
            lambda: numpyro.sample("w", dist.Normal().expand([10**9]))
        ),
        "dense design": lambda: ppl.exact(linear_regression, huge, huge[0]),
        "the same, sampled": lambda: ppl.fit(linear_regression, huge, huge[0], prior_scale=1.0),
        "covariance": lambda: small.cov("w"),
        "draws": lambda: small.sample(10**6),
        "chains": lambda: ppl.fit(suite.multilevel, *groups(100_000)),
        "cumsum": lambda: ppl.exact(
            lambda: numpyro.sample(
                "y",
                dist.Normal(numpyro.sample("w", dist.Normal().expand([10**5])).cumsum()),
                obs=0.0,
            )
        ),
        "nodes": lambda: ppl.learn_graph(
            smooth_signals, np.broadcast_to(np.arange(3.0)[:, None], (3, 10**7))
        ),
    }
    found = {}
    for name, job in jobs.items():
        found[name] = seconds(
            lambda: np.testing.assert_raises_regex(ValueError, "limit|up to|at most", job)
        )
    print(json.dumps(found))


def limits():
    table("Past a limit, under a 4 GB cap", "Refused in, s")
    for name, elapsed in fresh(__file__, "refusals").items():
        row(name, elapsed)


def repeats():
    import jax
    import psutil

    compiles = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append("backend_compile" in event)
    )
    X, y = data(200, 5)
    jobs = {
        "`exact` and `predict`": lambda: (
            ppl.exact(linear_regression, X + np.random.default_rng().random(), y)
            .predict(X)
            .std["y"]
        ),
        "`fit`": lambda: ppl.fit(suite.blr, X + np.random.default_rng().random(), y),
        "`learn_graph`": lambda: ppl.learn_graph(
            smooth_signals, X + np.random.default_rng().random(X.shape)
        ),
    }
    table("1,000 calls, after 50", "Compilations", "Memory growth, MB")
    for name, job in jobs.items():
        for count in (50, 1000):
            gc.collect()
            compiles.clear()
            before = psutil.Process().memory_info().rss
            for _ in range(count):
                job()
        gc.collect()
        row(name, sum(compiles), (psutil.Process().memory_info().rss - before) / 1e6)


def calls():
    from sklearn.linear_model import BayesianRidge

    table("Call", "Size", "First, ms", "Warm, ms", "Peer", "Peer ÷ ours", "Peak, MB")
    for rows, columns in [(300, 7), (200_000, 60)]:
        X, y = data(rows, columns)
        post, peer, rng = (
            ppl.exact(linear_regression, X, y),
            BayesianRidge().fit(X, y),
            np.random.default_rng(0),
        )
        jobs = {
            "`predict`, mean and sd": (
                lambda: post.predict(X).std["y"],
                "BayesianRidge",
                lambda: peer.predict(X, return_std=True),
            ),
            "`sample(4000)`": (
                lambda: post.sample(4000),
                "NumPy",
                lambda: rng.multivariate_normal(peer.coef_, peer.sigma_, 4000),
            ),
            "`analyze`": (lambda: ppl.analyze(linear_regression, X, y), None, None),
        }
        for name, (job, other, theirs) in jobs.items():
            first, ours = seconds(job), warm(job)
            row(
                name,
                f"{rows:,} × {columns}",
                first * 1e3,
                ours * 1e3,
                other or "",
                warm(theirs) / ours if other else "",
                peak_mb(job),
            )


def importing():
    def load(code):
        return min(
            seconds(lambda: subprocess.run([sys.executable, "-c", code], check=True))
            for _ in range(7)
        )

    floor = load("import numpyro")
    table("Import", "× `import numpyro`")
    for code in (
        "import ppl_models, ppl_inference",
        "from ppl_inference import exact",
        "from ppl_inference import fit",
    ):
        row(f"`{code}`", load(code) / floor)


if __name__ == "__main__":
    if sys.argv[1:] in (["refusals"], ["smooth_grid"]):
        globals()[sys.argv[1]]()
    else:
        run_sections(
            {f.__name__: f for f in (partitions, growth, limits, repeats, calls, importing)}
        )
