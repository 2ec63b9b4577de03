"""Henderson's equations on arrays, and the linear algebra that the models share with them."""
