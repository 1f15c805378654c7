"""`fit` beside NumPyro's NUTS: the smallest bulk ESS a second, each run in a fresh process.

The clock covers the call with its compiling, and not the imports. NUTS gets parallel chains of
1,000 warm-up steps and 1,000 draws, in float64 and without a progress bar.
"""

import json
import sys
import time

import multilevel
import numpy as np
import numpyro
from measure import SHARED, fresh, process_peak_mb, row, run_sections, smallest_ess, table
from problems import reference as suite

from ppl_inference import fit

MULTILEVEL = ["sleepstudy", "radon", "chem97", "graph_smoother"]


def measure(name, method, *options):
    """Print the seconds, the smallest ESS and the peak memory of one run."""
    if method != "fit":
        numpyro.set_host_device_count(4)
        numpyro.enable_x64()
    import jax

    if name in suite.POSTERIORDB:
        model, *args = suite.posteriordb(SHARED / "posteriordb" / name)
    else:
        model, *args = *multilevel.MULTILEVEL[name](), "non-centred" not in options
    start = time.perf_counter()
    if method == "fit":
        draws = fit(model, *args, progress=False).solution.chains.draws
    else:
        chains = 2 if name in ("chem97", "insteval") else 4  # half the time, at the same rate
        kernel = numpyro.infer.NUTS(lambda: model(*args), dense_mass="dense" in options)
        mcmc = numpyro.infer.MCMC(
            kernel, num_warmup=1000, num_samples=1000, num_chains=chains, progress_bar=False
        )
        mcmc.run(jax.random.key(0))
        draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    elapsed, peak = time.perf_counter() - start, process_peak_mb()
    print(json.dumps([elapsed, smallest_ess(draws), peak]))


def rate(name, *method):
    elapsed, ess, _ = fresh(__file__, "measure", name, *method)
    return ess / elapsed


def speed():
    table("Model", "fit, s", "fit, ESS/s", "÷ default NUTS", "÷ best tuned NUTS", "Peak, MB")
    ratios = []
    for name in [*suite.POSTERIORDB, *MULTILEVEL]:
        elapsed, ess, peak = fresh(__file__, "measure", name, "fit")
        tuned = [["dense"]] * (name != "chem97")  # its 2,500 × 2,500 mass matrix takes hours
        tuned += [["non-centred"]] * (name in MULTILEVEL)
        peers = rate(name, "nuts"), max(rate(name, "nuts", *options) for options in tuned)
        ratios.append(ess / elapsed / np.array(peers))
        row(
            name.split("-")[-1] if "blr" not in name else name[:5],
            elapsed,
            ess / elapsed,
            *ratios[-1],
            peak,
        )
    row("**Geometric mean**", "", "", *np.exp(np.log(ratios).mean(0)), "")


def insteval():
    table("InstEval", "Seconds", "Smallest ESS", "ESS/s", "Peak, MB")
    for method in ("fit", "nuts"):
        elapsed, ess, peak = fresh(__file__, "measure", "insteval", method)
        row(method, elapsed, ess, ess / elapsed, peak)


def accuracy():
    table("Check", "Result")
    gaps = []
    for name in suite.POSTERIORDB:
        folder = SHARED / "posteriordb" / name
        reference = json.loads((folder / "reference.json").read_text())
        gaps.append(suite.worst_gap(fit(*suite.posteriordb(folder)), reference))
    row("posteriordb: largest gap in a mean or sd, in combined MCSE", float(max(gaps)))
    for name, simulated in suite.CALIBRATION.items():
        row(
            f"Calibration, {name}, 400 runs: smallest p of 4 sites",
            float(min(suite.calibration(simulated, 400).values())),
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
    else:
        run_sections({"speed": speed, "insteval": insteval, "accuracy": accuracy})
