"""The tape and the sampler of a `Hierarchy`."""
