"""Graph solvers on plain arrays."""
