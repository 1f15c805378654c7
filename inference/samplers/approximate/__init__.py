"""Sample a block that is only about Gaussian, with a Gaussian approximation as the proposal.

density.py is the exact joint density, whose likelihood.py is a function of linear predictors.
gaussian.py puts a quadratic in the place of each of its terms, and start.py finds the first such
stand-ins. In the coordinates that they whiten, moves.py makes Metropolis steps under the exact
density, and run.py tunes and judges many chains at once.
"""
