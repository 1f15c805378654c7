"""Timing, peak memory and table rows, shared by the benchmarks."""

import json
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

SHARED = Path(__file__).parents[2] / "shared" / "data"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the models in `problems`


def seconds(job: Callable[[], Any]) -> float:
    """The time of one call."""
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def warm(job: Callable[[], Any], repeats: int = 5) -> float:
    """The best time of several calls, after a pause that lets other BLAS threads go idle."""
    time.sleep(0.3)
    return min(seconds(job) for _ in range(repeats))


def peak_mb(job: Callable[[], Any]) -> float:
    """The most memory that Python and NumPy hold during one call, beyond what they held before."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def process_peak_mb() -> float:
    """The peak resident memory of this whole process (Linux)."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1e3


def smallest_ess(draws: dict[str, Any]) -> float:
    """ArviZ's bulk ESS over all entries that vary. Read the peak of memory before its import."""
    from arviz_stats.base import array_stats

    from ppl_inference.samplers.convergence import by_parameter

    values = [x[x.std((1, 2)) > 1e-12] for x in map(by_parameter, draws.values())]
    return float(min(array_stats.ess(x).min() for x in values))


def fresh(script: str, *args: str) -> Any:
    """Run a script in a new process, and return the JSON on its last line."""
    done = subprocess.run([sys.executable, script, *args], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def row(*cells: Any) -> None:
    """Print one row of a Markdown table."""
    text = [f"{c:,.0f}" if isinstance(c, float) and c >= 1000 else c for c in cells]
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in text), "|")
    sys.stdout.flush()


def table(*headings: str) -> None:
    """Start a Markdown table."""
    print()
    row(*headings)
    row(*["---"] * len(headings))


def run_sections(sections: dict[str, Callable[[], None]]) -> None:
    """Run the sections named on the command line, or all of them."""
    for name in sys.argv[1:] or sections:
        print(f"\n## {name}")
        sections[name]()
