"""The mathematics of `graph_factor_analysis`, on plain arrays.

objective.py is the density and its gradient, curvature.py its second derivatives, and descent.py
finds its mode on given edges. edges.py adds edges and pruning.py drops them. common_factors.py
weighs edges against factors, groups.py tests which nodes are independent, and forms.py uses all of
these to choose among the forms of the model.
"""
