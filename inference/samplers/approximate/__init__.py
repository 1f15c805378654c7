"""Sample a block that is only about Gaussian, with a Gaussian approximation as the proposal.

density.py is the exact joint density, whose likelihood.py is a function of linear predictors.
gaussian.py puts a quadratic in the place of each of its terms, which stand_ins.py fits, first in
start.py and again in proposer.py. rivals.py looks for what that would miss. run.py then draws by
independent.py, or by the chains of population.py and their moves.py.
"""
