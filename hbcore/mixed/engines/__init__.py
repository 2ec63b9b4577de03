"""For each kind of model, its estimate and its sampler."""
