"""Prices, modelled year by year as new shops open. The data are simulated, and each year's are then discarded."""

import numpy as np

import hbcore as hb

rng = np.random.default_rng(1)
levels, trends = rng.normal(0, 2, 300), rng.normal(0.5, 0.2, 300)


def sales_of(year, n=20_000):
    shop = rng.integers(30 * (year - 2014), size=n)
    channel = rng.choice(["counter", "phone", "web"][: 2 + (year >= 2020)], size=n)
    price = 20 + levels[shop] + trends[shop] * (year - 2020) - 1.5 * (channel == "web") + rng.normal(size=n)
    return {"price": price, "year": np.full(n, year), "channel": channel, "shop": shop}


sums = hb.CrossProducts("price ~ year + channel + (year | shop)")
for year in range(2015, 2025):
    sums = sums.update(sales_of(year))
    if year % 3 == 0:
        fit = sums.model().fit()
        print(f"to {year}: {sums.n_obs:,} sales in {len(fit.random['shop'])} shops, {fit.fixed.round(2).to_dict()}")

posterior = sums.model().sample(rng=1)
print(posterior)
print("shop 7 on the web in 2025:", posterior.predict({"year": [2025], "channel": ["web"], "shop": [7]}).round(2))
