"""The names in a line of metrics, and the line's summary."""

from collections.abc import Iterable

from coherl.errors import require
from coherl.probe import fitting, measuring
from coherl.runs.folder import Metrics

ALWAYS = (
    "iteration", "train_return", "eval_return", "td_loss", "penalty", "d_eff", "rank", "coherence",
    "steps", "updates", "steps_per_second",
)  # fmt: skip
_SOMETIMES = (
    "train_episodes", "train_capped_episodes", "eval_episodes", "eval_capped_episodes", "eval_steps",
    "weight_norm", "network_dormant_fraction", "episode_return", "unix_time", "eval_overestimation",
    "heldout_td_loss", "seen_td_loss", "heldout_gap", *fitting.SUMMARY_NAMES,
)  # fmt: skip
_OF_THE_UPDATE = ("mean_q", "gradient_norm")
_OF_THE_REPORT = (
    "run",
    "group",
    "game",
    "seed",
    "returns",
    "return",
    "score",
    "d_eff_ridge_fraction",
)
_SHOWN = {
    "train_return": "train return {:.2f}",
    "eval_return": "eval return {:.2f}",
    "td_loss": "TD loss {:.4g}",
    "heldout_td_loss": "held-out {:.4g}",
    "d_eff_fraction": "d_eff/N {:.3f}",
    "rank": "rank {}",
    "steps_per_second": "{:,.1f} steps/s",
}


def require_new(names: Iterable[str]) -> None:
    """Refuses a part's name for a value if coherl has a value of its own under it."""
    for name in names:
        is_free = is_of_a_part(name) or name in _OF_THE_UPDATE
        require(is_free, f"A part logs a value named {name!r}, as coherl does. Rename it.")


def is_of_a_part(name: str) -> bool:
    """Whether this names a value that only some agents have, such as a further loss."""
    if name.startswith("loss/"):
        return True
    is_probes = name.rpartition("/")[2] in measuring.SUMMARY_NAMES
    is_ours = name in (*ALWAYS, *_SOMETIMES, *_OF_THE_UPDATE, *_OF_THE_REPORT)
    return not (is_probes or is_ours or name.startswith("/"))


def summary(line: Metrics, iterations: int) -> str:
    values = [
        form.format(line[name]) for name, form in _SHOWN.items() if line.get(name) is not None
    ]
    number = line["iteration"]
    return f"Iteration {number} done ({number + 1} of {iterations}): {', '.join(values)}"
