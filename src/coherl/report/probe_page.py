"""`coherl probe --out`: one HTML page, with no script and nothing loaded from elsewhere, that explains a result."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image

from coherl import __version__
from coherl.drawing import canvas, markup
from coherl.drawing.markup import Html, image, number, table, tag
from coherl.probe import Result, diagnostics, sensitivity
from coherl.probe.matrix import Matrix
from coherl.report import probe_figures
from coherl.support import files, progress

_TOP_STATES = 12
_TYPICAL_STATES = 3
_SHOWN_VALUES = 16
_OWN_DEFINITIONS = {
    "d_eff_fraction": "d_eff / N, which the paper plots",
    "rank": "singular values above {cutoff:g} of the largest",
    "coherence": "d_eff / rank: 1 if all states have the same leverage",
    "d_eff_ridge": "d_eff with a ridge of 0.001 of the mean squared singular value",
    "leverage_p50": "median leverage",
    "leverage_p99": "99th percentile of leverage",
    "d_eff_absolute": "d_eff under the authors' cut-off: singular values of at least 1e-5",
    "rank_absolute": "rank under that cut-off",
    "dead_units": "units that are 0 on every state",
    "rare_units": "units that are non-zero on 1 to 9 states",
}


class States(NamedTuple):
    """The states behind the rows of the features."""

    rows: np.ndarray  # [N] of the data
    decode: Callable[[np.ndarray], np.ndarray]  # rows [B] to states [B, *frame, stack]


def write(
    out: Path,
    name: str,
    features: Matrix,
    result: Result,
    states: States | None,
    dormancy: dict[str, float] | None = None,
) -> None:
    title = f"Effective dimension of {name}"
    sections: dict[str, list[Html]] = {}
    if result.rank:
        sections["Where the number comes from"] = list(_figures(features, result))
        sections["States with the highest leverage"] = list(_states(features, result, states))
    sections["All values"] = [_values(result)]
    if dormancy:
        rows = ([label, number(share)] for label, share in dormancy.items())
        sections["Dormant units of each layer"] = [table(["name", "share"], rows)]
    footer = [tag("p", f"Made by coherl {__version__}. States and units count from 0.")]
    page = markup.page(
        title, _headline(result), map(markup.banner, result.warnings), sections, footer
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(out, page.encode(errors="replace"))  # a file's name need not be UTF-8


def _headline(result: Result) -> str:
    size = f"N = {result.states:,} states and {len(result.singular_values):,} units"
    if not result.rank:
        return f"Every feature is 0 on {size}, so rank and d_eff are 0."
    return (
        f"d_eff is {number(result.d_eff)} on {size}. It is N times the largest leverage, and lies between the rank, "
        f"{result.rank:,}, where all states count alike, and N, where one state has a direction to itself. "
        f"{result.cutoff_note or ''}"
    )


def _figures(features: Matrix, result: Result) -> Iterator[Html]:
    with progress.track(
        "Explaining", sensitivity.rows_read(len(features), features.units), "rows"
    ) as advance:
        by_rank = sensitivity.d_eff_by_rank(features, result, advance)
        subsets = sensitivity.d_eff_by_states(features, result, advance)
    with canvas.style():
        for name, (figure, caption) in probe_figures.draw(result, by_rank, subsets).items():
            yield tag(
                "figure", image(canvas.png(figure), caption), tag("figcaption", caption), id=name
            )


def _states(features: Matrix, result: Result, states: States | None) -> Iterator[Html]:
    order = np.argsort(-result.leverage.round(9), kind="stable")  # ties in the order of the rows
    top, typical = order[:_TOP_STATES], order[len(order) // 2 :][:_TYPICAL_STATES]
    if states is None:
        numbers, mean = features.row_numbers(), result.rank / result.states
        rows = (
            [str(numbers[i]), number(result.leverage[i]), number(result.leverage[i] / mean)]
            for i in top
        )
        yield table(["row", "leverage", "times the mean"], rows)
        return

    is_stack = states.decode(states.rows[:1]).shape[-1] > 1

    def gallery(chosen: np.ndarray) -> Html:
        labels = (
            f"Leverage {number(result.leverage[i])}: state {i}, row {states.rows[i]} of the data"
            for i in chosen
        )
        shown = map(_state, states.decode(states.rows[chosen]))
        cards = (
            tag("figure", state, tag("figcaption", label))
            for state, label in zip(shown, labels, strict=True)
        )
        return tag("div", cards, class_="states", style=f"--width: {300 if is_stack else 160}px")

    order_of_frames = (
        " Frames run from oldest to newest. Blank ones come before the start of an episode."
    )
    yield tag("p", "The other states say least about these.", order_of_frames if is_stack else "")
    yield gallery(top)
    yield tag("h3", "For comparison, states of median leverage")
    yield gallery(typical)


def _state(state: np.ndarray) -> Html:
    """A state [*frame, stack] as a strip of pictures or, if its frames are no pictures, as numbers."""
    frames = np.moveaxis(state, -1, 0)
    if frames.ndim not in (3, 4):
        values = frames[-1].ravel().astype(float)
        listed = ", ".join(f"{value:.3g}" for value in values[:_SHOWN_VALUES])
        return tag("code", listed, ", ..." if len(values) > _SHOWN_VALUES else "")
    is_picture = frames.dtype == np.uint8 and frames.max() > 1
    low = 0 if is_picture else min(float(frames.min()), 0)
    light = (frames.astype(float) - low) / (255 if is_picture else float(frames.max()) - low or 1)
    if frames.ndim == 3 or frames.shape[-1] == 1:
        light = light.reshape(*frames.shape[:3], 1).repeat(3, axis=-1)
    # A channel for each kind of object, as in MinAtar.
    elif not (is_picture and frames.shape[-1] == 3):
        colours = np.resize([to_rgb(colour) for colour in canvas.COLOURS], (frames.shape[-1], 3))
        light = np.minimum(light @ colours, 1)
    spaced = np.pad(light, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=1)
    png = io.BytesIO()
    Image.fromarray(np.rint(255 * np.hstack(list(spaced))[:, :-1]).astype(np.uint8)).save(
        png, "png"
    )
    return image(png.getvalue(), "The state's frames")


def _values(result: Result) -> Html:
    summary = result.summary()
    own = {name: (text.format(cutoff=result.cutoff), "") for name, text in _OWN_DEFINITIONS.items()}
    definitions = {"d_eff": diagnostics.DEFINITIONS["d_eff"], **own, **diagnostics.DEFINITIONS}

    def shown(value: float | None) -> str:
        if value is None:
            return "not available"
        return f"{value:,}" if isinstance(value, int) else number(value)

    rows = ([name, shown(summary[name]), *about] for name, about in definitions.items())
    return table(["name", "value", "definition", "source"], rows)
