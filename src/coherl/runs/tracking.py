"""Sending a run's settings and metrics to Weights & Biases."""

import contextlib
import importlib.util
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from coherl.errors import UserError, require
from coherl.gin_text.syntax import from_text
from coherl.runs.folder import Metrics, RunFolder
from coherl.runs.identity import Bindings

Send = Callable[[list[Metrics]], None]  # takes the whole history, and sends what is new


def require_client() -> None:
    require(
        importlib.util.find_spec("wandb"),
        "--wandb needs the client of Weights & Biases: pip install 'coherl[wandb]'.",
    )


@contextlib.contextmanager
def connected(
    project: str, folder: RunFolder, run_id: str | None, bindings: Bindings
) -> Iterator[Send]:
    """The run has its own id there too, so a resumed run continues it."""
    import wandb

    entity, _, name = project.rpartition("/")
    try:
        remote = wandb.init(
            entity=entity or None,
            project=name,
            # The runs of the first release have no id.
            id=run_id or f"{zlib.crc32(bytes(folder.path.resolve())):08x}",
            name=str(folder.path),
            dir=folder.path,
            resume="allow",
            reinit="create_new",  # a pack has several at once
            settings=wandb.Settings(console="off"),
        )
    except wandb.errors.Error as error:
        raise UserError(
            f"Weights & Biases refused the run ({error}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    remote.config.update(_as_config(bindings), allow_val_change=True)
    sent = remote.step  # the next that it expects

    def send(history: list[Metrics]) -> None:
        nonlocal sent
        for line in history[sent:]:
            known = {name: value for name, value in line.items() if value is not None}
            remote.log(known, step=line["iteration"], commit=True)
        sent = max(sent, len(history))

    with remote:
        yield send


def _as_config(bindings: Bindings) -> dict[str, Any]:
    """Numbers stay numbers, so that they can be sorted and plotted. Parts stay as gin text."""
    values = {name: from_text(text) for name, text in bindings.items()}
    return {
        name: value if isinstance(value, int | float | str | None) else bindings[name]
        for name, value in values.items()
    }
