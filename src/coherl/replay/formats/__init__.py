"""One reader per format of logged play. Each has `recognize(path)`, which gives a `Source` or None."""

import os
from pathlib import Path

from coherl.errors import UserError
from coherl.replay.formats import dqn_replay, native
from coherl.replay.formats.source import Source

_READERS = (native, dqn_replay)
_EXPECTED = (
    "Expected DQN-Replay files (<Game>/<run>/replay_logs/$store$_observation_ckpt.0.gz, ...) or a folder with "
    "dataset.json, which `coherl collect --game GAME --out DIR --steps N` records."
)


def open_source(path: str | os.PathLike[str]) -> Source:
    """Recognizes a folder's format by its content."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise UserError(
            f"The data folder {folder} {'is a file' if folder.exists() else 'does not exist'}.\n{_EXPECTED}"
        )
    for reader in _READERS:
        if source := reader.recognize(folder):
            return source
    raise UserError(f"The folder {folder} holds no dataset.\n{_EXPECTED}")
