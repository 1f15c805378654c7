"""Solve a regression exactly, learn a graph, check both against MCMC, and write their reports."""

from pathlib import Path

import pandas as pd
from sklearn.datasets import load_diabetes

from ppl_inference import cross_check, exact, learn_graph, report
from ppl_models import linear_regression, smooth_signals

# Disease progression of 442 patients (Efron, Hastie, Johnstone and Tibshirani), in raw units.
X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
post = exact(linear_regression, X, y)
print(post)

check = cross_check(post)
print(f"\nRegression: {check.verdict}. {check.reason}")
print("Wrote", report(check, "reports/regression.html", title="Diabetes progression"))

# Daily temperatures of 2025. The graph is learned from them alone; the map only draws it.
folder = Path(__file__).parent / "data" / "us_weather_2025"
readings = pd.read_csv(folder / "signals.csv", index_col=0)
stations = pd.read_csv(folder / "nodes.csv", index_col=0)
places = stations[["lon", "lat"]]

graph = learn_graph(smooth_signals, readings).with_stability()
print(f"\n{graph}")
print(
    "Wrote", report(graph, "reports/weather.html", title="US weather stations", coordinates=places)
)

# MCMC over every possible edge is slow, so the cross-check takes the ten stations nearest Chicago.
near = ((places - [-87.6, 41.9]) ** 2).sum(axis=1).nsmallest(10).index
names = stations["name"][near].str.title()
check = cross_check(learn_graph(smooth_signals, readings[near].rename(columns=names)))
print(f"\nGraph: {check.verdict}. {check.reason}")
places = places.loc[near].rename(index=names)
print("Wrote", report(check, "reports/chicago.html", title="Ten stations", coordinates=places))
