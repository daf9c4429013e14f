"""What the experiments' tables come to, in a few numbers."""

from typing import Any

import numpy as np
import pandas as pd


def best_of_graphs(risks: pd.DataFrame) -> dict[str, Any]:
    """For each graph under Gaussian rewards, the k that does best, and the one that the heuristic favours."""
    gaussian = risks[risks.rewards == "gaussian"]
    return {name: _best(rows) for name, rows in gaussian.groupby("graph", sort=False)}


def advice(table: pd.DataFrame) -> dict[str, Any]:
    """For each representation in a table from `compare`, the k that does best, and those that the bounds favour."""
    result = {}
    for name, rows in table.groupby("representation", sort=False):
        k, bound = _lowest(rows[rows.condition_holds], "bound")
        result[name] = _best(rows) | {"bound_k": k, "bound": bound}
        if "samples_needed" in rows:
            k, needed = _lowest(rows, "samples_needed")
            result[name] |= {"samples_needed": k and int(np.ceil(needed)), "samples_needed_k": k}
    return result


def _best(rows: pd.DataFrame) -> dict[str, Any]:
    k, risk = _lowest(rows, "excess_risk")
    return {"best_k": k, "excess_risk": risk, "heuristic_k": _lowest(rows, "heuristic")[0]}


def _lowest(rows: pd.DataFrame, column: str) -> tuple[Any, Any]:
    """The first k with the least finite value in a column, and that value; or None and None."""
    if column not in rows or not np.isfinite(rows[column]).any():
        return None, None
    row = rows.iloc[rows[column].argmin()]
    return int(row.k), float(row[column])


def looseness(cases: pd.DataFrame) -> dict[str, Any]:
    """How often the bound failed over the cases of `check_bound`, and the factors by which it is too large."""
    result: dict[str, Any] = {
        "cases": len(cases),
        "trials": int(cases.trials.sum()),
        "failures": int(cases.failures.sum()),
        "worst_failure_rate": float((cases.failures / cases.trials).max()),
    }
    for name, bound, measured in (
        ("bound_over_risk", cases.bound, cases.excess_risk),
        ("bound_over_estimation", cases.bound_estimation, cases.estimation),
    ):
        ratios = (bound / measured)[measured > 0]
        for label in ("min", "median", "max"):
            result[f"{name}_{label}"] = float(ratios.agg(label)) if len(ratios) else None
    return result
