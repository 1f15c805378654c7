"""Learn a graph from signals, and check, use and draw the result.

A call passes through learn.py, which screens the signals and reduces them (summary.py), to the
model's learner in learners/. The learners' mathematics is on plain arrays:

- `graph_factor_analysis`: selection.py, which has factor/ choose the form and the edges.
- The smoothness models: sparsity.py chooses the penalty, and alternation.py solves for it, with
  dual.py for the graph step and candidates.py for the pairs.

The result is a `LearnedGraph` (fit.py). denoise.py, stability.py, check.py and report.py take one,
and ask its learner for whatever depends on the model.
"""
