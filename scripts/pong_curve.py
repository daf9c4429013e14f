"""Draws docs/figures/pong.png: the Pong agent's return, and what its kept weights give on fixed states.

Usage: python scripts/pong_curve.py STAGE [STAGE ...] EARLY_PLAY LATE_PLAY
"""

import sys
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import coherl
from coherl import probe, replay

STATES, EVERY = 2**14, 7  # of each play; iterations
*folders, early, late = map(Path, sys.argv[1:])
warnings.simplefilter("ignore", probe.ProbeWarning)


def drawn(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """States whose returns are known, and those returns."""
    data = replay.load(folder)
    rows = data.state_rows()
    returns = data.discounted_returns(rows, 0.99, clip=True)
    known = np.flatnonzero(np.isfinite(returns))
    places = np.sort(np.random.default_rng(0).choice(known, STATES, replace=False))
    return data.states(rows[places]), returns[places]


(early_states, _), (late_states, returns) = drawn(early), drawn(late)
runs, curve, points, start = [coherl.load(folder) for folder in folders], [], [], 0
for run in runs:
    curve += [((start + line["steps"]) / 1e6, line["train_return"]) for line in run.metrics]
    for line in run.metrics[::-EVERY][::-1]:
        then = run.at(line["iteration"])
        features = then.features(late_states)
        on_both = probe.effective_dimension(np.concatenate([then.features(early_states), features]))
        on_late = probe.effective_dimension(features)
        fit = probe.value_fit(features, returns / returns.std(), STATES // 4)
        shares = [
            x / each.states for each in (on_both, on_late) for x in (each.d_eff, each.d_eff_ridge)
        ]
        points.append(((start + line["steps"]) / 1e6, *shares, fit.approximation, *fit.estimation))
        print(np.round(points[-1], 4).tolist(), flush=True)
    start += run.metrics[-1]["steps"]

steps, *shares, approximation, estimation = np.transpose(points)
figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
panels[0].plot(*np.array(curve, float).T, "k.-")
panels[0].set(title="Training return", ylim=(-21, 21))
for panel, (exact, ridge), title in zip(
    panels[1:3], (shares[:2], shares[2:]), ("Early and late play", "Late play"), strict=True
):
    panel.plot(steps, exact, "C0.-", label="d_eff / N")
    panel.plot(steps, ridge, "C1.--", label="ridge d_eff / N")
    panel.set(title=title, ylim=(0, 1.05))
panels[3].plot(steps, approximation, "C2x-", label="approximation")
panels[3].plot(steps, estimation, "C3x--", label="estimation")
panels[3].set(title="Fit's error, on late play", yscale="log")
for panel in panels:
    panel.set(xlabel="millions of steps")
    for end in np.cumsum([run.metrics[-1]["steps"] for run in runs[:-1]]):
        panel.axvline(end / 1e6, color="grey", linestyle=":")
lines = panels[2].lines[:2] + panels[3].lines[:2]
figure.legend(handles=lines, loc="outside lower right", ncols=4, frameon=False)
figure.savefig(Path(__file__).parents[1] / "docs" / "figures" / "pong.png", dpi=110)
