"""For each kind of model, its data in standard form, its priors and its sampler."""
