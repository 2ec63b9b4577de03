"""From a design to the standard form that the kernels work on, and how its equations are solved."""
