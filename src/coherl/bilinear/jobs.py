"""The jobs of `coherl bilin`: a run or a study, shown as a table and saved in a new folder."""

import contextlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from coherl import __version__
from coherl.bilinear import experiment, models, studies
from coherl.support import files, workshops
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
        print(
            *(f"{_cell(getattr(record, name)):>12}" for name in _COLUMNS.values()),
            file=stream,
            flush=True,
        )

    with _new_folder(out) as folder:
        problem = models.make(model, seed, **sizes)
        result = experiment.run(problem, seed=seed, on_iteration=show, **learner)
        print(file=stream)
        if result.infeasible:
            log.info(
                f"No hypothesis is feasible after iteration {result.history[-1].iteration}: the class is not "
                f"realizable, or the radius {result.radius:.3g} is too small. Returning the best policy so far. "
                "Try a larger --radius."
            )
        settings = {
            "model": model,
            "seed": seed,
            "options": sizes | learner,
            "dimension": problem.dimension,
        }
        summary = settings | result.summary()
        if folder:
            from coherl.bilinear import plots  # Matplotlib takes longer to load than most runs take

            arrays: dict[str, Any] = problem.world.arrays(problem.policy(result.best))
            np.save(folder / "policy.npy", arrays.pop("policy"))
            np.savez_compressed(folder / "model.npz", horizon=problem.world.horizon, **arrays)
            plots.plot_run(result, f"{model}, seed {seed}", folder)
            _write_result(folder, summary)
    return summary


def study(name: str, seeds: range, out: Path | None) -> dict[str, Any]:
    with _new_folder(out) as folder:
        rows = studies.run(name, seeds)
        summary = {"study": name, "seeds": list(seeds), "rows": rows}
        if folder:
            from coherl.bilinear import plots

            plots.plot_study(name, rows, folder)
            _write_result(folder, summary)
    return summary


def _new_folder(out: Path | None) -> contextlib.AbstractContextManager[Path | None]:
    if out is None:
        return contextlib.nullcontext()
    files.require_vacant(out)
    return workshops.new_folder(out)


def _write_result(folder: Path, summary: dict[str, Any]) -> None:
    files.write_json(
        folder / "result.json", {"format_version": FORMAT_VERSION, "coherl": __version__, **summary}
    )


def as_table(rows: list[studies.Row]) -> str:
    """A study's rows in aligned columns, without their single trials."""
    names = [name for name in rows[0] if name != "trials"]
    lines = [names, *([_cell(row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in lines
    )


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value
