"""Draws each run's test accuracy over the simulated hours."""

import umbel
from matplotlib.figure import Figure

rows = umbel.metrics("stragglers.toml", metrics=["server.accuracy", "round.seconds"])
rows = rows.query("status == 'completed'")

figure = Figure(figsize=(5, 3.2), layout="constrained")
axes = figure.subplots()
for place, (method, runs) in enumerate(rows.groupby("method", sort=False)):
    for _, run in runs.groupby("number"):
        rounds = run.pivot(index="round", columns="metric", values="value")
        hours = rounds["round.seconds"].fillna(0).cumsum() / 3600
        (line,) = axes.plot(hours, rounds["server.accuracy"], color=f"C{place}", linewidth=1)
    line.set_label(method)
axes.set(xlabel="simulated hours", ylabel="test accuracy")
axes.legend()
figure.savefig("accuracy.png", dpi=150)
