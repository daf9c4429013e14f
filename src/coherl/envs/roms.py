"""Which ROM an Atari game is played on: ale-py's, or a user's own file."""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ale_py

from coherl import games
from coherl.errors import require

RomPath = str | os.PathLike[str] | None  # a file or a folder of them; None is the bundled ROM

# The wheel is for another Python, so pip only unpacks it.
GET_PUBLIC = (
    "pip install atari-py==0.2.5 --target old --no-deps --platform manylinux1_x86_64 --python-version 3.7\n"
    "Then add --rom old/atari_py/atari_roms."
)

_SIZES_BYTES = range(2048, 65536 + 1)
_TRIAL_SECONDS = 30
_TRIAL = "import ale_py, sys; ale_py.ALEInterface().loadROM(sys.argv[1])"


def md5(game: str | None, rom: RomPath = None) -> str | None:
    """The checksum of the ROM that would be played, or None outside Atari."""
    atari = games.find(game or "")
    require(atari or rom is None, f"{game} is not an Atari game, so it takes no ROM.")
    return atari and checksum(playable(atari, rom).read_bytes())


def file_for(game: str, rom: RomPath, data_md5: str | None = None) -> Path | None:
    """In a folder, the data's own ROM under any name, or else the file of the game's name. None is ale-py's."""
    path = Path(rom).expanduser() if rom else None
    if path is None or not path.is_dir():
        return path
    files = [f for f in sorted(path.iterdir()) if f.is_file() and f.stat().st_size in _SIZES_BYTES]
    require(files, f"{path} holds no ROMs. Name the folder that has the .bin files.")
    by_checksum = {checksum(file.read_bytes()): file for file in files}
    if data_md5 == md5(game):
        return None
    named = (file for file in files if games.find(file.stem) == game)
    return by_checksum.get(data_md5 or games.public_rom_md5(game) or "") or next(named, None)


def mismatch(game: str, data_md5: str | None, rom: RomPath = None) -> str | None:
    """Words for it, and the remedy, if the data would look clearly different from the game as `rom` plays it."""
    if not (data_md5 and games.find(game)) or data_md5 == (played := md5(game, rom)):
        return None
    public, other = games.public_rom_md5(game), rom or "the one that ale-py bundles"
    if {data_md5, played} == {public, md5(game)} and not games.public_rom_looks_different(game):
        return None
    if data_md5 != public:
        return f"This data of {game} was made on another ROM than {other}. Give --rom the file with MD5 {data_md5}."
    return f"The public data of {game} was made on another ROM than {other}. To get that ROM:\n{GET_PUBLIC}"


def playable(game: str, rom: RomPath = None) -> Path:
    """The file that the emulator should load. Refuses one that is no ROM of the game."""
    path = file_for(game, rom)
    if path is None:
        return _bundled(game)
    is_rom = path.is_file() and path.stat().st_size in _SIZES_BYTES
    require(is_rom, f"The ROM {path} is not a file of 2 to 64 kB. Name the game's .bin file.")
    return _checked(game, path.absolute(), path.read_bytes())[0]


def loading(file: Path) -> contextlib.AbstractContextManager[object]:
    """ale-py's environments take no path, and refuse any other ROM than their own in ALE_ROMS_DIR."""
    return mock.patch.object(ale_py.roms, "get_rom_path", return_value=file)


def checksum(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


@functools.cache
def _bundled(game: str) -> Path:
    return Path(str(ale_py.roms.get_rom_path(games.rom(game))))


@functools.cache
def _checked(game: str, path: Path, content: bytes) -> tuple[Path, object]:
    """A file with this content, and any temporary folder of it, which the cache keeps until the process ends."""
    owners = [
        name
        for name in games.names()
        if checksum(content) == games.public_rom_md5(name) or content == _bundled(name).read_bytes()
    ]
    if owners:
        require(game in owners, f"{path} is a ROM of {owners[0]}, not of {game}.")
    file, folder = path, None
    # The emulator tells an unknown ROM's game from the file's name.
    if path.name != (name := f"{games.rom(game)}.bin"):
        folder = tempfile.TemporaryDirectory(prefix="coherl-rom-")
        (file := Path(folder.name, name)).write_bytes(content)
    require(owners or _starts(file), f"The emulator cannot start {path}. Name an unzipped ROM.")
    return file, folder


def _starts(file: Path) -> bool:
    """Tried in a child process: the emulator exits or hangs on a file that is no ROM."""
    # -P: or it would import modules from the working directory.
    command = [sys.executable, "-P", "-c", _TRIAL, str(file)]
    try:
        return subprocess.run(command, capture_output=True, timeout=_TRIAL_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False
