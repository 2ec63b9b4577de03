"""The moves of a mixed model's sampler."""
