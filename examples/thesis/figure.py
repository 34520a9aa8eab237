"""Draws each strategy's test accuracy over the rounds: the mean over seeds, and one deviation."""

import umbel
from matplotlib.figure import Figure

# The search lets only each strategy's best learning rate complete.
rows = umbel.metrics("thesis.toml", metrics="server.test-accuracy").query("status == 'completed'")

figure = Figure(figsize=(5, 3.2), layout="constrained")
axes = figure.subplots()
# Runs with different fingerprints are different experiments, and get a line each.
for (strategy, *_), runs in rows.groupby(["strategy", "learning-rate", "fingerprint"], sort=False):
    by_round = runs.groupby("round")["value"]
    mean, deviation = by_round.mean(), by_round.std()
    axes.plot(mean, label=strategy)
    axes.fill_between(mean.index, mean - deviation, mean + deviation, alpha=0.2)
axes.set(xlabel="round", ylabel="test accuracy")
axes.legend()
figure.savefig("accuracy.pdf")
