"""Three web pages' conversion rates, learned day by day. The data are simulated, and each day's are then discarded."""

import numpy as np

import hbcore as hb

rng = np.random.default_rng(1)
true_rates = np.array([0.040, 0.045, 0.055])

prior = hb.conjugate.BetaBinomial(a=np.ones(3), b=20)  # one stream for each page
state, weeks, this_week = prior, [], prior
for day in range(1, 29):
    visits = rng.poisson(300, size=3)
    sales = rng.binomial(visits, true_rates)
    low, high = state.predictive(visits).interval(0.99)
    if ((sales < low) | (sales > high)).any():
        print(f"day {day}: sales of {sales} were a surprise")
    state, this_week = state.update(sales, visits), this_week.update(sales, visits)

    if day % 7 == 0:
        best = state.posterior.rvs((10_000, 3), rng=rng).argmax(axis=1)
        chances = np.bincount(best, minlength=3) / len(best)
        print(f"day {day}: rates {state.posterior.mean().round(4)}, chance of being best {chances.round(2)}")
        weeks.append(this_week)
        this_week = prior

# The weeks could have been summarised on separate machines, in any order.
print(f"day by day:   {state.posterior}, log evidence {state.log_evidence.sum():.6f}")
merged = prior.merge(*reversed(weeks))
print(f"merged weeks: {merged.posterior}, log evidence {merged.log_evidence.sum():.6f}")
