"""Learn which weather stations are neighbours from temperatures alone, and fill in an outage."""

from pathlib import Path

import numpy as np
import pandas as pd

from ppl_inference import learn_graph
from ppl_models import graph_factor_analysis

# NOAA GHCN-Daily; see SOURCE.txt in that folder.
DATA = Path(__file__).parent / "data" / "us_weather_2025"
names = pd.read_csv(DATA / "nodes.csv", index_col=0)["name"]
readings = pd.read_csv(DATA / "signals.csv", index_col=0).rename(columns=names)
past, future = readings[:300], readings[300:]

graph = learn_graph(graph_factor_analysis, past).with_stability(splits=3)
print(graph)
print(graph.edges.head(8).round(2).to_string(index=False))

# A tenth of the stations stop reporting for the rest of the year.
silent = np.arange(readings.shape[1]) % 10 == 0
guess = graph.denoise(future.mask(np.broadcast_to(silent, future.shape)))
truth, scored = future.to_numpy(), silent & future.notna().to_numpy()
low, high = guess.interval(0.9)["readings"]
for name, estimate in [
    ("the graph", guess.mean["readings"]),
    ("station means", past.mean().values),
]:
    print(f"Error from {name}: {np.sqrt(np.mean((estimate - truth)[scored] ** 2)):.2f} °C")
print(f"The 90% intervals hold {((low < truth) & (truth < high))[scored].mean():.0%} of the truth.")
