"""Sending a run's settings and metrics to Weights & Biases, and nothing about the user or the machine."""

import contextlib
import hashlib
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from coherl.errors import UserError
from coherl.gin_text.syntax import Unreadable, from_text, to_text
from coherl.runs.folder import Metrics, RunFolder
from coherl.runs.identity import Bindings

Send = Callable[[list[Metrics]], None]  # takes the whole history, and sends what is new

# Left to itself, the client sends the host, the git remote, the command line, code, packages and system data.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "host": "",
    "disable_git": True,
    "git_commit": None,
    "git_remote_url": None,
    "disable_code": True,
    "save_code": False,
    "label_disable": True,
    "sagemaker_disable": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
_PATH = re.compile(r"(?<![\w.])(~\w*)?/\S.*", re.DOTALL)  # from its root to the end of the text
# The client's log has LevelDB's layout: in each block, a checksum, a size and a kind lead each piece of a record.
_BLOCK_BYTES, _HEADER, _WHOLE, _LAST = 32_768, struct.Struct("<IHB"), 1, 4


@contextlib.contextmanager
def connected(
    project: str, folder: RunFolder, run_id: str | None, bindings: Bindings
) -> Iterator[Send]:
    """The run has its own id there too, so a resumed run continues it."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    entity, _, name = project.rpartition("/")
    try:
        remote = wandb.init(
            entity=entity or None,
            project=name,
            id=run_id or f"{zlib.crc32(bytes(folder.path.resolve())):08x}",
            name=folder.path.resolve().name,
            dir=folder.path,
            resume="allow",
            reinit="create_new",  # a pack has several at once
            settings=wandb.Settings(**_PRIVATE),
        )
    except wandb.errors.Error as error:
        fix = "Run `wandb login`, or set WANDB_MODE=offline."
        raise UserError(f"Weights & Biases refused the run ({error}). {fix}") from error
    shown = {setting: _shown(text) for setting, text in bindings.items()}
    remote.config.update(shown, allow_val_change=True)
    # Offline, no server tells which step comes next.
    sent = _logged(folder, remote.project, remote.id) if remote.offline else remote.step

    def send(history: list[Metrics]) -> None:
        nonlocal sent
        for line in history[sent:]:
            known = {name: value for name, value in line.items() if value is not None}
            remote.log(known, step=line["iteration"], commit=True)
        sent = max(sent, len(history))

    with remote:
        yield send


def _shown(text: str) -> Any:
    """A setting's value. Numbers stay numbers, so that they can be sorted and plotted. Parts stay as gin text."""
    value = without_folders(from_text(text))
    return value if isinstance(value, int | float | str | None) else to_text(value)


def without_folders(value: Any) -> Any:
    """An absolute path becomes its last name, and a hash that keeps two datasets of one name apart.

    >>> without_folders(("/home/ann/my data/Pong", "MinAtar/Breakout-v1"))
    ('Pong#642b3a', 'MinAtar/Breakout-v1')
    """

    def shortened(path: re.Match[str]) -> str:
        return f"{PurePath(path[0]).name}#{hashlib.sha256(ascii(path[0]).encode()).hexdigest()[:6]}"

    if isinstance(value, tuple | list):
        return type(value)(map(without_folders, value))
    if isinstance(value, dict):
        return dict(map(without_folders, value.items()))
    if isinstance(value, Unreadable):
        value = value.text
    return _PATH.sub(shortened, value) if isinstance(value, str) else value


def _logged(folder: RunFolder, project: str, run_id: str) -> int:
    """How many iterations earlier starts have logged. A count of our own would miss what a kill kept off the disk."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    steps = [-1]
    for file in folder.path.glob(f"*wandb/*run-*/run-{run_id}.wandb"):
        records = list(map(Record.FromString, _records(file)))
        if any(record.run.project == project for record in records):
            steps += [record.history.step.num for record in records if record.HasField("history")]
    return max(steps) + 1


def _records(file: Path) -> Iterator[bytes]:
    """Up to the first that was not written whole."""
    content, record = file.read_bytes(), b""
    start = _HEADER.size  # the file's own header is as long
    while start + _HEADER.size <= len(content):
        checksum, size, kind = _HEADER.unpack_from(content, start)
        start += _HEADER.size + size
        piece = content[start - size : start]
        if zlib.crc32(bytes([kind]) + piece) != checksum:
            return
        record += piece
        if kind in (_WHOLE, _LAST):
            yield record
            record = b""
        if (padding := -start % _BLOCK_BYTES) < _HEADER.size:
            start += padding
