"""Failure rates of ten pumps (Gaver and O'Muircheartaigh, 1987): do they differ, and by how much?"""

import numpy as np

import hbcore as hb

failures = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
hours = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])  # thousands

varying = hb.Hierarchy()
alpha = varying.add("alpha", hb.Exponential(1))
beta = varying.add("beta", hb.Gamma(0.1, 1))
theta = varying.add("theta", hb.Gamma(alpha, beta), size=10)
varying.observe("failures", hb.Poisson(theta * hours), failures)

common = hb.Hierarchy()
common.observe("failures", hb.Poisson(common.add("rate", hb.Exponential(1)) * hours), failures)

posterior = varying.sample(rng=1)
print(varying.plan(), posterior, sep="\n\n")
print("\nVarying rates against one rate:", hb.bayes_factor(varying, common, rng=1))
print("Median rate of a new pump:", np.median(posterior.predict(fresh="theta", rng=1)["theta"]).round(2))

estimate = varying.empirical_bayes()
print(f"\n{estimate}")
plug_in = varying.given(estimate.estimates).sample(rng=1)
print("Plug-in sd over full posterior sd:", (plug_in.sd("theta") / posterior.sd("theta")).round(2))
