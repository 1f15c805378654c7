"""`fit` beside NumPyro's NUTS where the outcomes are not Gaussian.

The figure is the smallest bulk ESS a second of one whole call in a fresh process, as the median of
three seeds. NUTS gets four parallel chains in float64, and the better of two forms of the model.
"""

import json
import sys
import time

import numpy as np
import numpyro
from measure import fresh, process_peak_mb, row, run_sections, smallest_ess, table
from outcomes import OUTCOMES, SUITE
from problems.likelihoods import CALIBRATION, gaps
from problems.reference import calibration

from ppl_inference import fit, nuts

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


def median(name, method, form, seeds=SEEDS):
    """Of the seconds, the ESS a second and the peak memory."""
    runs = np.array([fresh(__file__, "measure", name, method, seed, form) for seed in seeds])
    runs[:, 1] /= runs[:, 0]
    return np.median(runs, 0).tolist()


def speed():
    table("Model", "fit, s", "fit, ESS/s", "NUTS, ESS/s", "÷ NUTS", "Peak, MB")
    ratios = []
    for name in (problem.__name__ for problem in SUITE):
        elapsed, rate, peak = median(name, "fit", "centred")
        peer = max(median(name, "nuts", form)[1] for form in FORMS)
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


def calibrated():
    table("Simulation-based calibration, 400 runs", "Smallest p of 3 sites")
    for name, simulated in CALIBRATION.items():
        row(name, float(min(calibration(simulated, 400).values())))


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
    else:
        run_sections({f.__name__: f for f in (speed, insteval, accuracy, calibrated)})
