"""The jobs of `coherl bilin`: a run or a study, shown as a table and saved in a new folder."""

import contextlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from coherl import __version__
from coherl.bilinear import experiment, models, studies
from coherl.support import files
from coherl.support.messages import log

FORMAT_VERSION = 1
# heading: field of a record
_COLUMNS = {
    "iteration": "iteration",
    "trajectories": "trajectories",
    "claimed": "claimed_value",
    "sampled": "sampled_value",
    "feasible": "feasible",
    "exact": "value",
    "potential": "potential",
    "info_gain": "information_gain",
}


def learn(
    model: str,
    seed: int,
    sizes: dict[str, Any],
    learner: dict[str, Any],
    out: Path | None,
    stream: IO[str],
) -> dict[str, Any]:
    """Shows each iteration on `stream`. `sizes` go to `models.make`, and `learner` to `experiment.run`."""

    def show(record: experiment.Record) -> None:
        if record.iteration == 0:
            print(*(f"{heading:>12}" for heading in _COLUMNS), file=stream)
        cells = (_cell(getattr(record, name)) for name in _COLUMNS.values())
        print(*(f"{cell:>12}" for cell in cells), file=stream, flush=True)

    with files.new_folder(out) if out else contextlib.nullcontext() as folder:
        problem = models.make(model, seed, **sizes)
        result = experiment.run(problem, seed=seed, on_iteration=show, **learner)
        print(file=stream)
        if result.infeasible:
            log.info(
                f"No hypothesis is feasible after iteration {result.history[-1].iteration}: the class is not "
                f"realizable, or the radius {result.radius:.3g} is too small. Returning the best policy so far. "
                "Try a larger --radius."
            )
        summary = {"model": model, "seed": seed, "options": sizes | learner}
        summary |= {"dimension": problem.dimension} | result.summary()
        if folder:
            from coherl.bilinear import plots  # Matplotlib takes longer to load than most runs take

            arrays: dict[str, Any] = problem.world.arrays(problem.policy(result.best))
            np.save(folder / "policy.npy", arrays.pop("policy"))
            np.savez_compressed(folder / "model.npz", horizon=problem.world.horizon, **arrays)
            plots.plot_run(result, f"{model}, seed {seed}", folder)
            _write_result(folder, summary)
    return summary


def study(name: str, seeds: range, out: Path | None) -> dict[str, Any]:
    with files.new_folder(out) if out else contextlib.nullcontext() as folder:
        rows = studies.run(name, seeds)
        summary = {"study": name, "seeds": list(seeds), "rows": rows}
        if folder:
            from coherl.bilinear import plots

            plots.plot_study(name, rows, folder)
            _write_result(folder, summary)
    return summary


def _write_result(folder: Path, summary: dict[str, Any]) -> None:
    header = {"format_version": FORMAT_VERSION, "coherl": __version__}
    files.write_json(folder / "result.json", header | summary)


def as_table(rows: list[studies.Row]) -> str:
    """A study's rows in aligned columns, without their single trials."""
    import pandas as pd

    return pd.DataFrame(rows, dtype=object).drop(columns="trials").map(_cell).to_string(index=False)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value
