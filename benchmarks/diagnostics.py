"""The verdict's error rates, and the speed of sampling, summaries, LOO and reports.

Run `python benchmarks/diagnostics.py [verdict alarms fit nuts statistics loops report]`.
"""

import json
import sys
import tempfile
import time
from copy import copy
from importlib import import_module
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from measure import fresh, peak_mb, process_peak_mb, row, run_sections, seconds, table, warm
from numpyro.infer import MCMC, NUTS, Predictive
from problems import reference as suite

import ppl_inference as ppl
from ppl_inference.diagnostics import cross_check
from ppl_inference.diagnostics.verdict import judge
from ppl_inference.model.batches import Batches
from ppl_inference.model.call import float64
from ppl_inference.model.prepare import prepare
from ppl_inference.posteriors.sampled import Sampled
from ppl_inference.samplers import convergence, psis
from ppl_inference.samplers.chains import Chains
from ppl_inference.samplers.nuts import Sampler
from ppl_models import linear_regression, smooth_signals


def regression(X, y=None):
    w = numpyro.sample("w", dist.Normal(0, 2).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ w, 1.0), obs=y)


def regression_data(rows, columns, seed=0, noise=np.random.Generator.standard_normal):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    return X, X @ rng.normal(size=columns) + noise(rng, size=rows)


def exact_draws(X, y, seed=1):
    return {"w": ppl.exact(regression, X, y).sample(4000, seed)["w"].reshape(4, 1000, -1)}


def as_sampled(X, y, draws):
    call = prepare(regression, (X, y), {})
    return ppl.Posterior(Sampled(call, Chains(draws)), Batches(call), "nuts")


def verdict():
    """Real NUTS chains of 4 × 1,000 draws, against exact posteriors and against faulty ones."""
    faults = ["mean + 0.2 sd", "sd × 1.15", "sd × 0.85", "correlations lost"]
    table("posterior", "runs", "false alarms", "inconclusive", *(f"caught: {f}" for f in faults))
    for name, model, rows, columns, runs in [
        ("Gaussian, 3", regression, 50, 3, 150),
        ("Student-t, 12", linear_regression, 40, 10, 60),
        ("Gaussian, 100", regression, 200, 100, 10),
    ]:
        X, y = regression_data(rows, columns)
        post = ppl.exact(model, X, y)
        sites = post.solution.latent

        def flat(values, lead, sites=sites):
            return np.concatenate([np.reshape(values[k], (*lead, -1)) for k in sites], -1)

        mean, sd = flat(post.mean, ()), flat(post.std, ())
        sampler = Sampler(post.call.run, warmup=500, near=post.sample(4000))
        verdicts = []
        for seed in range(runs):
            rng = np.random.default_rng(seed)
            draws = flat(sampler.run(seed, 1000, 4, progress=False).draws, (4, 1000))
            reference = flat(post.sample(20_000, seed + 1), (4, 5000))
            one = np.arange(len(mean)) == rng.integers(len(mean))
            changed = [mean + (draws - mean) * (1 + step * one) for step in (0.15, -0.15)]
            trials = [(x, reference) for x in (draws, draws + 0.2 * sd * one, *changed)]
            trials.append((draws, rng.permuted(reference, axis=1)))
            verdicts.append([judge(*pair, mean=mean, sd=sd).verdict for pair in trials])
        verdicts = np.array(verdicts)
        caught = [f"{share:.0%}" for share in (verdicts[:, 1:] == "disagree").mean(0)]
        right = list(verdicts[:, 0])
        row(name, runs, right.count("disagree"), right.count("inconclusive"), *caught)


def wave(t, y):
    angle = 2 * np.pi * t / numpyro.sample("period", dist.Uniform(2, 40))
    w = numpyro.sample("w", dist.Normal(0, 2).expand([2]))
    mean = w[0] * jax.numpy.sin(angle) + w[1] * jax.numpy.cos(angle)
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(1))), obs=y)


def loading(y):
    scale = numpyro.sample("scale", dist.Normal(0, 3))
    z = numpyro.sample("z", dist.Normal().expand(y.shape))
    numpyro.sample("y", dist.Normal(scale * z, 1), obs=y)


def right_results():
    """Names, numbers of runs, and calls whose results are right."""
    rng, t = np.random.default_rng(0), np.arange(60.0)
    year, income = rng.uniform(1990, 2020, 80), rng.lognormal(11, 0.5, 80)
    raw, dollars = np.column_stack([year, income]), rng.normal(3e3 * year + 2 * income, 4e4)
    schools = np.array([15.0, 10, 16, 11, 9, 11, 10, 18]), np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    waves = np.sin(2 * np.pi * t / 5) + 0.5 * np.sin(2 * np.pi * t / 20) + rng.normal(0, 0.4, 60)
    return [
        ("Gaussian, 3", 135, (regression, *regression_data(50, 3))),
        ("Student-t, 12", 60, (linear_regression, *regression_data(40, 10))),
        ("Gaussian, 100", 5, (regression, *regression_data(200, 100))),
        ("Raw dollars, built-in model", 60, (linear_regression, raw, dollars)),
        ("Raw dollars, flat priors", 60, (suite.flat, suite.with_ones(year, income), dollars)),
        ("Eight schools", 50, (suite.eight_schools, *schools)),
        ("A period, with negligible modes", 30, (wave, t, waves)),
        ("A sign, with two equal modes", 10, (loading, rng.normal(0, 3, 8))),
    ]


def alarms():
    """The whole of `cross_check` on right results, with a new fit and new starts in each run.

    Each model's sampler is compiled once, so the first run's draws whiten all its runs.
    """
    table("posterior", "runs", "false alarms", "inconclusive", "due to a scout", "CPU s a run")
    for name, runs, call in right_results():
        build, first, checks, start = cross_check.sampler_near, [], [], time.process_time()

        def reuse(call, reference):
            first.append(copy(first[0]) if first else build(call, reference))
            with float64(call):
                first[-1].near = first[-1].unconstrain(cross_check._thinned(reference))
            return first[-1]

        with mock.patch.object(cross_check, "sampler_near", reuse):
            for seed in range(runs):
                check = ppl.cross_check(ppl.fit(*call, seed=seed), seed=seed, progress=False)
                checks.append((check.verdict, "independently" in check.reason))
        verdicts, scouts = zip(*checks, strict=True)
        counts = verdicts.count("disagree"), verdicts.count("inconclusive"), sum(scouts)
        row(name, runs, *counts, (time.process_time() - start) / runs)


def fit():
    """How often a regression reads "model misfit"."""
    from ppl_inference.diagnostics.criticism import Criticism, fit_findings

    table("noise", "rows", "data sets", "misfit", "second look")
    for name, noise in [
        ("Gaussian", np.random.Generator.standard_normal),
        ("Student-t(3)", lambda rng, size: rng.standard_t(3, size)),
    ]:
        for rows in 100, 500:
            found = []
            for seed in range(40):
                post = ppl.exact(linear_regression, *regression_data(rows, 4, seed, noise))
                found.append({finding.status for finding in fit_findings(Criticism.of(post))})
            misfit = sum("fail" in statuses for statuses in found)
            row(name, rows, len(found), misfit, sum("caution" in statuses for statuses in found))


def sampling_run(method, rows, columns):
    """The first and second call in this process, on different data of one shape."""

    def stock(X, y):
        numpyro.enable_x64()
        mcmc = MCMC(
            NUTS(regression), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False
        )
        mcmc.run(jax.random.key(0), X, y)
        return np.asarray(mcmc.get_samples()["w"])

    numpyro.set_host_device_count(4 if method == "stock" else 1)  # NumPyro's fastest setting
    job = {
        "stock": stock,
        "nuts": lambda X, y: ppl.nuts(regression, X, y, progress=False),
        "cross_check": lambda X, y: ppl.cross_check(ppl.exact(regression, X, y), progress=False),
    }[method]
    data = [regression_data(int(rows), int(columns), seed) for seed in (0, 1)]
    return [*(seconds(lambda pair=pair: job(*pair)) for pair in data), process_peak_mb()]


def nuts():
    """Against NumPyro's MCMC with parallel chains, each in a fresh process."""
    table("call", "rows × columns", "first s", "× MCMC", "second s", "× MCMC", "process MB")
    for shape in [("200", "5"), ("5000", "30")]:
        times = {
            m: fresh(__file__, "sampling", m, *shape) for m in ("stock", "nuts", "cross_check")
        }
        for method, (first, second, memory) in times.items():
            ratios = times["stock"][0] / first, times["stock"][1] / second
            name = "MCMC" if method == "stock" else method
            row(name, " × ".join(shape), first, ratios[0], second, ratios[1], memory)


def statistics():
    """Calls on 4,000 draws, against ArviZ and NumPyro. ArviZ's LOO is given the log likelihood."""
    import arviz_base
    import arviz_stats

    table("call", "rows × columns", "first s", "warm s", "peer", "peer s", "× faster", "MB")
    for rows, columns in [(200, 5), (4000, 500)]:
        X, y = regression_data(rows, columns)
        draws = exact_draws(X, y)
        flat = {"w": np.concatenate(draws["w"])}

        def post(X=X, y=y, draws=draws):
            return as_sampled(X, y, draws)

        def predictive(X=X, flat=flat):
            with jax.enable_x64(True):
                return np.asarray(Predictive(regression, flat)(jax.random.key(0), X.copy())["y"])

        def stock_tree(X=X, y=y, draws=draws, flat=flat, predictive=predictive):
            with jax.enable_x64(True):
                terms = numpyro.infer.log_likelihood(regression, flat, X.copy(), y.copy())["y"]
            groups = {"posterior_predictive": predictive(), "log_likelihood": np.asarray(terms)}
            groups = {name: {"y": x.reshape(4, 1000, -1)} for name, x in groups.items()}
            return arviz_base.from_dict({"posterior": draws, **groups})

        tree = stock_tree()
        jobs = {
            "summary": (lambda: post().summary(), "ArviZ", lambda t=tree: arviz_stats.summary(t)),
            "loo": (
                lambda: post().loo(),
                "ArviZ",
                lambda t=tree: arviz_stats.loo(t, pointwise=True),
            ),
            "to_arviz": (lambda: post().to_arviz(prior=False), "NumPyro, ArviZ", stock_tree),
            "predict, mean": (
                lambda: post().predict().mean["y"],
                "Predictive",
                lambda: predictive().mean(0),
            ),
            "predict, interval": (
                lambda: post().predict().interval()["y"],
                "Predictive",
                lambda: np.quantile(predictive(), [0.05, 0.95], axis=0),
            ),
        }
        for name, (job, peer, peer_job) in jobs.items():
            first, ours, theirs = (
                seconds(job),
                warm(job, 2),
                warm(peer_job, 2 if rows < 1000 else 1),
            )
            row(name, f"{rows} × {columns}", first, ours, peer, theirs, theirs / ours, peak_mb(job))


def cpu_seconds(job):
    start = time.process_time()
    job()
    return time.process_time() - start


def import_run(method):
    """A first call in this process, and then what is left to import of ArviZ's statistics."""
    data = regression_data(200, 5)
    job = {
        "nuts": lambda: ppl.nuts(regression, *data, progress=False),
        "cross_check": lambda: ppl.cross_check(ppl.exact(regression, *data), progress=False),
    }[method]
    return [cpu_seconds(job), cpu_seconds(lambda: import_module("arviz_stats.base"))]


def loops():
    """The inner loops that do not call ArviZ, against its array functions, in CPU time."""
    from arviz_stats.base import array_stats as arviz

    rng = np.random.default_rng(0)
    x, terms = rng.normal(size=(128, 4, 1000)), -(rng.normal(1, 0.3, (4000, 2000)) ** 2)
    by_row = terms.T.copy()[:, None]
    table("loop", "ours s", "ArviZ s", "× faster")
    for name, *jobs in [
        ("PSIS, 2,000 rows", lambda: psis.leave_one_out(terms, terms), lambda: arviz.loo(by_row)),
        ("ESS, 128 parameters", lambda: convergence.ess(x), lambda: arviz.ess(x, method="mean")),
        ("R-hat, the same", lambda: convergence.r_hat(x), lambda: arviz.rhat(x, method="split")),
    ]:
        ours, theirs = (min(cpu_seconds(job) for _ in range(3)) for job in jobs)
        row(name, ours, theirs, theirs / ours)
    table("first call, 200 × 5", "s", "import of ArviZ s", "× slower with it")
    for method in "nuts", "cross_check":
        call, loading = fresh(__file__, "import", method)
        row(method, call, loading, 1 + loading / call)


def report_run(kind, rows, columns):
    """A report in a fresh process, imports included, with any sampling done beforehand."""
    X, y = regression_data(int(rows), int(columns))
    judging = 0.0
    if kind == "graph":
        result = ppl.learn_graph(smooth_signals, X + np.roll(X, 1, axis=1))
    else:
        post = (
            ppl.exact(regression, X, y) if kind == "exact" else as_sampled(X, y, exact_draws(X, y))
        )
        samples, start = exact_draws(X, y, seed=2), time.perf_counter()
        result = ppl.cross_check(post, samples)
        judging = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.html"
        taken = seconds(lambda: ppl.report(result, path))
        return [judging, taken, path.stat().st_size / 1e6, process_peak_mb()]


def report():
    table("result", "rows × columns", "verdict s", "report s", "file MB", "process MB")
    for kind, *shape in [
        ("exact", "200", "3"),
        ("exact", "100000", "20"),
        ("exact", "4000", "3000"),
        ("sampled", "100000", "20"),
        ("sampled", "4000", "3000"),
        ("graph", "200", "2000"),
    ]:
        row(kind, " × ".join(shape), *fresh(__file__, "page", kind, *shape))


if __name__ == "__main__":
    children = {"sampling": sampling_run, "page": report_run, "import": import_run}
    if sys.argv[1:2] and sys.argv[1] in children:
        print(json.dumps(children[sys.argv[1]](*sys.argv[2:])))
    else:
        run_sections(
            {f.__name__: f for f in (verdict, alarms, fit, nuts, statistics, loops, report)}
        )
