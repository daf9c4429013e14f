"""The environment that a dataset records, as Gymnasium's EnvSpec in JSON: how to play it, and what that imports."""

import json
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from coherl import games
from coherl.envs.environment import FRAMES_PER_STEP, MAX_EPISODE_STEPS, VARIANT
from coherl.errors import UserError

Recorded = dict[str, Any]  # an EnvSpec, as read from JSON

WAYS_OUT = "To score in coherl's own game, bind Environment.env_spec = None. Not to evaluate, add --eval_steps 0."

# These only watch the play. Some would write files or open a window.
_WATCHERS = {
    "DataCollector", "HumanRendering", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection",
}  # fmt: skip
# These only make Atari's screens into frames, as coherl does.
_FRAME_MAKERS = {
    "AtariPreprocessing", "FrameStack", "FrameStackObservation", "GrayscaleObservation", "ResizeObservation",
}  # fmt: skip


def is_atari(recorded: Recorded) -> bool:
    return str(recorded.get("entry_point")).endswith(":AtariEnv")


def protocol(recorded: Recorded) -> dict[str, Any]:
    """The settings of `Environment` that play it."""
    played = _essentials(recorded)
    text, limit = json.dumps(played, sort_keys=True), played["max_episode_steps"]
    if not is_atari(played):
        registered = gymnasium.registry.get(played["id"])
        is_plain = (
            registered
            and entry_point(registered).startswith("gymnasium.")
            and _essentials(vars(registered)) == played
        )
        longer = {"max_episode_steps": limit} if limit and limit > MAX_EPISODE_STEPS else {}
        return longer | ({} if is_plain else {"env_spec": text})
    options, preprocessing = played["kwargs"], _preprocessing(played)
    outer_skip = preprocessing.get("frame_skip", 1)
    limits = [
        (options.get("max_num_frames_per_episode") or 0) // FRAMES_PER_STEP,
        (limit or 0) // outer_skip,
    ]
    settings: dict[str, Any] = {
        "sticky": float(options.get("repeat_action_probability", games.STICKY)),
        "noop_frames": preprocessing.get("noop_max", 0),
        "max_pool": outer_skip > 1,
        **{name: options[name] for name in VARIANT if options.get(name)},  # 0 is always the default
    }
    if (steps := min(filter(None, limits), default=MAX_EPISODE_STEPS)) != MAX_EPISODE_STEPS:
        settings["max_episode_steps"] = steps
    return settings | ({"env_spec": text} if any(_beyond_our_atari(played)) else {})


def require_playable_on_atari(text: str | None) -> None:
    """An Atari game keeps its EnvSpec only if that has rules which no other setting can express."""
    if text and (rules := list(_beyond_our_atari(_parsed(text)))):
        raise UserError(f"The data has {', '.join(rules)}, which coherl's Atari lacks.\n{WAYS_OUT}")


def modules(text: str | None) -> list[str]:
    """Those of the environment and of its wrappers."""
    if not text or is_atari(recorded := _parsed(text)):
        return []
    makers = [recorded, *recorded["additional_wrappers"]]
    return [maker["entry_point"].partition(":")[0] for maker in makers]


def foreign(text: str | None) -> list[str]:
    """The entry points that it would call, apart from registered environments and Gymnasium's own wrappers.

    A module's name is not enough to go by: gymnasium:make, for one, imports whatever its argument names.
    """
    if not text or is_atari(recorded := _parsed(text)):
        return []
    names = [wrapper["entry_point"] for wrapper in recorded["additional_wrappers"]]
    found = [name for name in names if name != _gymnasiums_wrapper(name)]
    if recorded["entry_point"] not in map(entry_point, gymnasium.registry.values()):
        found.insert(0, recorded["entry_point"])
    return found


def entry_point(spec: EnvSpec) -> str:
    """As `module:name`, also where a class or a function was registered."""
    maker = spec.entry_point
    if isinstance(maker, str):
        return maker
    return f"{getattr(maker, '__module__', '')}:{getattr(maker, '__name__', '')}"


def _parsed(text: str) -> Recorded:
    try:
        recorded = json.loads(text)
        for maker in (recorded, *recorded["additional_wrappers"]):
            maker["entry_point"].partition(":")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"Environment.env_spec is not an EnvSpec in JSON ({error!r}).") from error
    return recorded


def _essentials(recorded: Recorded) -> Recorded:
    """Only what changes the play."""
    options = recorded.get("kwargs") or {}
    return {
        "id": recorded["id"],
        "entry_point": recorded["entry_point"],
        "max_episode_steps": recorded.get("max_episode_steps"),
        "kwargs": {name: value for name, value in options.items() if name != "render_mode"},
        "additional_wrappers": [
            each | {"entry_point": _gymnasiums_wrapper(each["entry_point"]) or each["entry_point"]}
            for each in recorded.get("additional_wrappers") or ()
            if each["name"] not in _WATCHERS
        ],
    }


def _gymnasiums_wrapper(name: str) -> str | None:
    """The entry point that this wrapper has in the installed Gymnasium, which moved many in version 1."""
    module, _, kind = name.partition(":")
    wrapper = vars(gymnasium.wrappers).get(kind)
    is_own = module.startswith("gymnasium.wrappers") and isinstance(wrapper, type)
    return f"{wrapper.__module__}:{kind}" if is_own and kind not in _WATCHERS else None


def _preprocessing(recorded: Recorded) -> dict[str, Any]:
    options = {each["name"]: each["kwargs"] for each in recorded["additional_wrappers"]}
    return options.get("AtariPreprocessing") or {}


def _beyond_our_atari(recorded: Recorded) -> Iterator[str]:
    options, preprocessing = recorded["kwargs"], _preprocessing(recorded)
    skip = options.get("frameskip", FRAMES_PER_STEP)
    if not isinstance(skip, int):
        yield "a random frame skip"
    elif (frames := skip * preprocessing.get("frame_skip", 1)) != FRAMES_PER_STEP:
        yield f"a frame skip of {frames}"
    if preprocessing.get("terminal_on_life_loss"):
        yield "episodes that end with each life"
    names = [wrapper["name"] for wrapper in recorded["additional_wrappers"]]
    yield from (f"the wrapper {name}" for name in names if name not in _FRAME_MAKERS)
