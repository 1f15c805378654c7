"""The mathematics of `graph_factor_analysis`, on plain arrays.

objective.py is the density with its derivatives, and descent.py finds its mode on given edges.
edges.py adds and drops edges, and groups.py tests which nodes are independent. selection.py, in the
folder above, uses them to choose among the forms of the model.
"""
