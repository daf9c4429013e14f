"""What the experiments' tables come to, in a few numbers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from coherl.theory.experiments import Table


def groups(table: Table, key: str) -> dict[str, Table]:
    """The rows for each value of a column, in the order of first appearance."""
    grouped: dict[str, Table] = {}
    for row in table:
        grouped.setdefault(row[key], []).append(row)
    return grouped


def best_of_graphs(risks: Table) -> dict[str, dict[str, Any]]:
    """For each graph under Gaussian rewards, the k that does best, and the one that the heuristic favours."""
    return {
        name: _best(rows)
        for name, rows in groups(groups(risks, "rewards")["gaussian"], "graph").items()
    }


def advice(table: Table) -> dict[str, dict[str, Any]]:
    """For each representation in a table from `compare`, the k that does best, and those that the bounds favour."""
    result = {}
    for name, rows in groups(table, "representation").items():
        covered = _lowest((row for row in rows if row["condition_holds"]), "bound")
        result[name] = _best(rows) | {"bound_k": covered.get("k"), "bound": covered.get("bound")}
        if "samples_needed" in rows[0]:
            cheapest = _lowest(rows, "samples_needed")
            needed = int(np.ceil(cheapest["samples_needed"])) if cheapest else None
            result[name] |= {"samples_needed": needed, "samples_needed_k": cheapest.get("k")}
    return result


def _best(rows: Table) -> dict[str, Any]:
    best = _lowest(rows, "excess_risk")
    return {
        "best_k": best.get("k"),
        "excess_risk": best.get("excess_risk"),
        "heuristic_k": _lowest(rows, "heuristic").get("k"),
    }


def _lowest(rows: Iterable[dict[str, Any]], column: str) -> dict[str, Any]:
    """The first row with the least finite value in a column, or an empty one."""
    finite = [row for row in rows if np.isfinite(row.get(column, np.inf))]
    return min(finite, key=lambda row: row[column], default={})


def looseness(cases: Table) -> dict[str, Any]:
    """How often the bound failed over the cases of `check_bound`, and the factors by which it is too large."""
    trials, failures = (sum(case[column] for case in cases) for column in ("trials", "failures"))
    result = {
        "cases": len(cases),
        "trials": trials,
        "failures": failures,
        "worst_failure_rate": max(case["failures"] / case["trials"] for case in cases),
    }
    for name, bound, measured in (
        ("bound_over_risk", "bound", "excess_risk"),
        ("bound_over_estimation", "bound_estimation", "estimation"),
    ):
        ratios = [case[bound] / case[measured] for case in cases if case[measured] > 0]
        for label, level in (("min", 0.0), ("median", 0.5), ("max", 1.0)):
            result[f"{name}_{label}"] = float(np.quantile(ratios, level)) if ratios else None
    return result
