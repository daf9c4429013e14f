"""A user's own ROM file in place of the one that ale-py bundles."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ale_py

from coherl import games
from coherl.errors import require
from coherl.support import files

RomPath = str | os.PathLike[str] | None  # None is the bundled ROM

_SIZES_BYTES = range(2048, 65536 + 1)
_TRIAL_SECONDS = 30
_TRIAL = "import ale_py, sys; ale_py.ALEInterface().loadROM(sys.argv[1])"


def md5(game: str, rom: RomPath = None) -> str:
    return checksum(_bundled(game) if rom is None else _read(game, rom))


def playable(game: str, rom: RomPath = None) -> Path:
    """What the emulator itself should load, once `rom` is checked."""
    path = _named_copy(game, _read(game, rom)) if rom else ale_py.roms.get_rom_path(games.rom(game))
    assert path is not None
    return path


def substituted(game: str, rom: RomPath) -> contextlib.AbstractContextManager[object]:
    """Within the block, ale-py's environments load `rom`, once it is checked."""
    return contextlib.nullcontext() if rom is None else loading(playable(game, rom))


def loading(file: Path) -> contextlib.AbstractContextManager[object]:
    """ale-py's environments take no path, and refuse any other ROM than their own in ALE_ROMS_DIR."""
    return mock.patch.object(ale_py.roms, "get_rom_path", return_value=file)


def checksum(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _bundled(game: str) -> bytes:
    return playable(game).read_bytes()


def _read(game: str, rom: str | os.PathLike[str]) -> bytes:
    path = Path(rom).expanduser()
    require(path.is_file(), f"The ROM {path} is not a file. Name the game's .bin file.")
    require(
        path.stat().st_size in _SIZES_BYTES,
        f"{path} has {path.stat().st_size:,} bytes, and an Atari ROM has 2 to 64 kB. Name the game's .bin file.",
    )
    content = path.read_bytes()
    owner = _owner(content)
    require(owner in (game, None), f"{path} is a ROM of {owner}, not of {game}.")
    require(
        content == _bundled(game) or _starts(game, content),
        f"The emulator cannot start {path}. Name a ROM of {game}, unzipped.",
    )
    return content


@functools.cache
def _owner(content: bytes) -> str | None:
    digest = checksum(content)
    known = (
        game
        for game in games.names()
        if digest == games.public_rom_md5(game) or content == _bundled(game)
    )
    return next(known, None)


@functools.cache
def _starts(game: str, content: bytes) -> bool:
    """Tried in a child process: the emulator exits or hangs on a file that is no ROM."""
    # -P: or it would import modules from the working directory.
    command = [sys.executable, "-P", "-c", _TRIAL, str(_named_copy(game, content))]
    try:
        return subprocess.run(command, capture_output=True, timeout=_TRIAL_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


@functools.cache
def _named_copy(game: str, content: bytes) -> Path:
    """The emulator tells an unknown ROM's game from the file's name, and reads the file again whenever seeded."""
    # A shared TMPDIR may not show one host's locks to another.
    prefix = f"coherl-rom-{socket.gethostname()}-"
    _remove_abandoned_copies(prefix)
    copy = Path(tempfile.mkdtemp(prefix=prefix)) / f"{games.rom(game)}.bin"
    atexit.register(shutil.rmtree, copy.parent, ignore_errors=True)
    file = copy.open("wb")
    atexit.register(file.close)  # it stays open, and so locked, while this process lives
    files.try_lock(file)
    file.write(content)
    file.flush()
    return copy


def _remove_abandoned_copies(prefix: str) -> None:
    """A copy needs a name, so a killed process leaves it behind for the next to remove."""
    for copy in Path(tempfile.gettempdir()).glob(f"{prefix}*/*.bin"):
        with contextlib.suppress(OSError):  # another user's, or just removed
            # An empty one is about to be locked.
            if copy.stat().st_size == 0 or copy.parent.is_symlink():
                continue
            with copy.open("r+b") as file:
                is_abandoned = files.try_lock(file, without_locks=False)
            if is_abandoned:
                copy.unlink()
                copy.parent.rmdir()
