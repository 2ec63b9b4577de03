"""What every sampler shares, and the general transitions."""
