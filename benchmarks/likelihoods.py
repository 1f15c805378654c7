"""`fit` beside NumPyro's NUTS where the outcomes are not Gaussian.

The figure is the smallest bulk ESS a second of one whole call in a fresh process, as the median of
three seeds. NUTS gets four parallel chains in float64, and the form that wins with the first seed.
"""

import json
import sys
import time
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np
import numpyro
from measure import fresh, process_peak_mb, row, run_sections, seconds, smallest_ess, table
from outcomes import OUTCOMES, SUITE
from problems.likelihoods import CALIBRATION, gaps
from problems.reference import calibration

from ppl_inference import cross_check, fit, nuts, report

SEEDS = "0", "1", "2"
FORMS = "centred", "non-centred"


def measure(name, method, seed, form):
    """Print the seconds, the smallest ESS and the peak memory of one run."""
    if method == "nuts":
        numpyro.set_host_device_count(4)
        numpyro.enable_x64()
    import jax

    model, *args = *OUTCOMES[name](), form == "centred"
    start = time.perf_counter()
    if method == "fit":
        draws = fit(model, *args, seed=int(seed), progress=False).solution.chains.draws
    else:
        kernel = numpyro.infer.NUTS(lambda: model(*args))
        mcmc = numpyro.infer.MCMC(
            kernel, num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False
        )
        mcmc.run(jax.random.key(int(seed)))
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    elapsed, peak = time.perf_counter() - start, process_peak_mb()
    print(json.dumps([elapsed, smallest_ess(draws), peak]))


@cache
def _run(name, method, seed, form):
    elapsed, ess, peak = fresh(__file__, "measure", name, method, seed, form)
    return elapsed, ess / elapsed, peak


def median(name, method, form, seeds=SEEDS):
    """Of the seconds, the ESS a second and the peak memory."""
    return np.median([_run(name, method, seed, form) for seed in seeds], 0).tolist()


def speed():
    table("Model", "fit, s", "fit, ESS/s", "NUTS, ESS/s", "÷ NUTS", "Peak, MB")
    ratios = []
    for name in (problem.__name__ for problem in SUITE):
        elapsed, rate, peak = median(name, "fit", "centred")
        form = max(FORMS, key=lambda form, name=name: _run(name, "nuts", SEEDS[0], form)[1])
        peer = median(name, "nuts", form)[1]
        ratios.append(rate / peer)
        row(name, elapsed, rate, peer, ratios[-1], peak)
    row("**Geometric mean**", "", "", "", float(np.exp(np.log(ratios).mean())), "")


def insteval():
    table("InstEval, yes or no", "Seconds", "ESS/s", "Peak, MB")
    for method, form in ("fit", "centred"), *(("nuts", form) for form in FORMS):
        row(f"{method}, {form}", *median("insteval", method, form, SEEDS[:1]))


def accuracy():
    """The gaps to a long run of NUTS, in combined MCSE, over every entry's mean and sd."""
    table("Model", "Entries", "Largest gap", "Root mean square", "NUTS's smallest ESS")
    for problem in SUITE:
        model, *args = *problem(), False
        runs = fit(model, *args, progress=False), nuts(model, *args, draws=5000, progress=False)
        draws = [post.solution.chains.draws for post in runs]
        found = gaps(*draws)
        size = float(np.sqrt(np.mean(found**2)))
        row(
            problem.__name__, len(found) // 2, float(abs(found).max()), size, smallest_ess(draws[1])
        )


def afterwards():
    """What users do with a result, in seconds."""
    table("Model", "predict", "loo", "Rows with a high k̂", "cross_check", "Verdict", "report")
    for problem in SUITE:
        row(problem.__name__, *_uses(fit(*problem(), progress=False)))


def _uses(post):
    predicting, leaving_out = seconds(lambda: post.predict().mean["y"]), seconds(post.loo)
    high, checks = int((post.loo().pareto_k > 0.7).sum()), []
    checking = seconds(lambda: checks.append(cross_check(post, progress=False)))
    with TemporaryDirectory() as folder:
        reporting = seconds(lambda: report(checks[0], f"{folder}/report.html"))
    return predicting, leaving_out, high, checking, checks[0].verdict, reporting


def calibrated():
    table("Simulation-based calibration, 400 runs", "Smallest p of 3 sites")
    for name, simulated in CALIBRATION.items():
        row(name, float(min(calibration(simulated, 400).values())))


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
    else:
        sections = speed, insteval, accuracy, afterwards, calibrated
        run_sections({f.__name__: f for f in sections})
