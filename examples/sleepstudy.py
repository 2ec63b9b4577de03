"""Reaction times of 18 people over ten days of restricted sleep: a REML fit, then the full posterior."""

import hbcore as hb

model = hb.MixedModel("Reaction ~ Days + (Days | Subject)", hb.datasets.sleepstudy())
print(model.fit(), end="\n\n")
print(model.sample(rng=1))
