"""The families of mixed models and hierarchies: their registry, their links, and a compiled file for each density."""
