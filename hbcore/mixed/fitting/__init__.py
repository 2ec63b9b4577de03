"""Point estimates: the marginal likelihood of each kind of model, its maximum and its uncertainty."""
