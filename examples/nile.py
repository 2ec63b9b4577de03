"""The Nile's annual flow as a wandering level seen through noise."""

import numpy as np

import hbcore as hb
from hbcore.statespace import level, regression

flow = hb.datasets.nile().set_index("year")["flow"]
model = hb.StateSpace.from_parts(level())

fit = model.fit(flow)
print(fit, end="\n\n")

smoothed = fit.model.smooth(flow)
print(f"The level fell most in {smoothed.mean['level'].diff().idxmin()}.")
lower, upper = smoothed.forecast(10).interval(0.9)
print(
    f"The flow in 1980 is from {lower.loc[1980, 'flow']:.0f} to {upper.loc[1980, 'flow']:.0f}, with probability 0.9.\n"
)

# The posterior also carries the doubt about the two variances.
post = model.sample(flow, rng=1)
fall = post["state"][:, :, flow.index.get_loc(1895), 0] - post["state"][:, :, flow.index.get_loc(1902), 0]
print(post)
print(f"The level fell by over 100 from 1895 to 1902 with probability {np.mean(fall > 100):.2f}.\n")

# Given one step in 1899, the level has no need to wander.
step = regression(flow.index >= 1899, sd=0, names="step")
broken = hb.StateSpace.from_parts(level(), step).fit(flow)
print(broken, broken.model.smooth(flow), sep="\n\n")
