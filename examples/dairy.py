"""Henderson's dairy model: does the supplement raise milk yield, and which bulls have the best daughters?"""

import hbcore as hb

herd = hb.datasets.simulate_herd(1200, n_herds=12, lactations=3, rng=1)
records = herd.records.assign(cow=herd.records["animal"])  # a copy of the id, for the permanent environment
model = hb.MixedModel(
    "milk ~ diet + lactation + (1 | animal) + (1 | cow) + (1 | herd)", records, relations={"animal": herd.pedigree}
)

fit = model.fit()
print(fit)
print("\nHeritability within herds (simulated as 0.3):", fit.heritability(exclude="herd"), sep="\n")
print("\nRepeatability (simulated as 0.4):", fit.repeatability(exclude="herd"), sep="\n")

# Bulls have no records of their own: their values come from their relatives.
sires = fit.breeding_values(among="sires").assign(truth=herd.breeding_values["milk"])
print("\nThe best sires:", sires[["value", "se", "reliability", "offspring", "truth"]].head().round(2), sep="\n")

post = model.sample(rng=1)
print("\nThe posterior of the diet's effect, simulated as 2 kg a day:")
print(post.summary("beta").filter(like="diet", axis=0)[["mean", "2.5%", "97.5%"]].round(2))
