"""What makes two runs the same. Resuming, sweeps and the report all ask here, so they cannot disagree.

To add a setting, give it a line in `ADDED`, and name it in `FREE` if it changes no result.
"""

from collections.abc import Collection

Bindings = dict[str, str]  # every setting in force: its gin name, and its value as gin text

# Each setting that the first release lacked, with the value that behaves as that release did.
ADDED: Bindings = {}

DATA_PATHS = ("Offline.data", "Probe.data")

# These change no result. The data and the ROM may move, since their checksums are compared.
FREE = frozenset({
    "Run.iterations", "Run.keep_checkpoints", "Run.keep_weights_every",
    "Offline.placement", "Offline.device_bytes", "Offline.dispatch_updates",
    "Environment.rom", *DATA_PATHS,
})  # fmt: skip

# The runs of one group in a report may also differ in these. Probe settings that differ get a caveat instead.
_POOLED = frozenset({
    "Run.seed", "Environment.game", "Online.log_experience",
    "Evaluation.steps", "Evaluation.episodes", "Evaluation.max_envs",
    "Probe.states", "Probe.cutoff", "Probe.percent",
})  # fmt: skip
# Another ROM is another game, and a report has only the path to tell so.
_NOT_POOLED = frozenset({"Environment.rom"})


def is_sound(recorded: object) -> bool:
    """Whether what a file holds has the form of `Bindings`."""
    return isinstance(recorded, dict) and all(isinstance(text, str) for text in recorded.values())


def as_gin(bindings: Bindings) -> str:
    return "".join(f"{name} = {text}\n" for name, text in bindings.items())


def missing(recorded: Bindings) -> Bindings:
    """The settings that were added after these were recorded, for the parts that the run has."""
    if ADDED.keys() <= recorded.keys():
        return {}
    parts = {_part(name) for name in recorded}
    parts |= {text[1:-2] for text in recorded.values() if text.startswith("@")}  # a part may have had no settings
    return {name: text for name, text in ADDED.items() if name not in recorded and _part(name) in parts}


def completed(recorded: Bindings) -> Bindings:
    """Settings from any release, as this one would have recorded them."""
    return recorded | missing(recorded)


def fixed(bindings: Bindings, swept: Collection[str] = ()) -> Bindings:
    """The settings that a run keeps for life. In a sweep, whatever is `swept` tells runs apart too."""
    return {name: text for name, text in bindings.items() if name not in FREE or name in swept}


def differences(before: Bindings, now: Bindings) -> dict[str, str]:
    """Each setting that differs, with words for how.

    >>> differences({"Run.seed": "0", "Run.alpha": "0.0"}, {"Run.seed": "0", "Run.alpha": "0.1"})
    {'Run.alpha': 'was 0.0, is now 0.1'}
    """
    return {
        name: f"was {before.get(name, 'unset')}, is now {now.get(name, 'unset')}"
        for name in sorted(before | now)
        if before.get(name) != now.get(name)
    }


def in_words(changes: dict[str, str]) -> str:
    return "; ".join(f"{name} {how}" for name, how in changes.items())


def of_group(bindings: Bindings, *, is_offline: bool) -> Bindings:
    """The settings that runs must share for a report to pool them."""
    ignored = (FREE | _POOLED) - _NOT_POOLED
    unused_parts = {"Online" if is_offline else "Offline"}
    if float(bindings["Run.alpha"]) == 0:  # the penalty is off, whatever its form
        ignored |= {"Agent.regularizer", "Agent.penalty_scale"}
        unused_parts.add(bindings.get("Agent.regularizer", "None").strip("@()"))
    return {name: text for name, text in bindings.items() if name not in ignored and _part(name) not in unused_parts}


def _part(name: str) -> str:
    return name.rpartition(".")[0]
