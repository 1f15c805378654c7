"""A NumPyro model bound to its data: its arguments, sites, structure and own density."""
