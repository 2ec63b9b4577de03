"""Henderson's mixed model equations: cross-products, layout and solvers."""
