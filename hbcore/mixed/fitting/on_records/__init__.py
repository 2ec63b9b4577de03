"""Large animal models by iteration on the records, which forms no cross-products."""
