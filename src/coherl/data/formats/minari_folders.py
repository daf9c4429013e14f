"""Finding and fetching Minari's datasets. Reading them is `minari_data`'s job."""

import contextlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from coherl.data.formats.source import Source
from coherl.data.formats.streams import first_line
from coherl.errors import UserError, require
from coherl.support.messages import log

PREFIX, METADATA = "minari:", "metadata.json"
INSTALL = "Install the extra: pip install '.[minari]'."
_ID = re.compile(r"([-\w]+/)*[-\w]+-v[0-9]+")


def holds(folder: Path) -> bool:
    return _is_data(folder / "data") or (folder.name == "data" and _is_data(folder))


def _is_data(data: Path) -> bool:
    """Other programs have a metadata.json too."""
    with contextlib.suppress(OSError):
        is_beside = (data / "main_data.hdf5").is_file() or (data / "0" / METADATA).is_file()
        return b'"minari_version"' in (data / METADATA).read_bytes() or is_beside
    return False


def recognize(folder: Path) -> Source | None:
    if not holds(folder):
        return None
    from coherl.data.formats import minari_data  # it loads the emulator, which other formats spare

    return minari_data.open_data(folder if _is_data(folder / "data") else folder.absolute().parent)


def local(name: str) -> Path | None:
    """The folder of the dataset with this id, if minari has it on this machine."""
    root = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    return Path(root, name) if _ID.fullmatch(name) and holds(Path(root, name)) else None


def prepare(name: str) -> Path:
    """The folder of the dataset with this id. minari downloads it unless it is there."""
    require(_ID.fullmatch(name), f"{name} is no Minari id, such as atari/pong/expert-v0.")
    if not local(name):
        require(importlib.util.find_spec("minari"), f"{name} is a Minari dataset. {INSTALL}")
        log.info(f"Fetching {name}.")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                importlib.import_module("minari").download_dataset(name)
        except Exception as error:  # its servers' clients have no narrower common class
            raise UserError(f"minari could not fetch {name}: {first_line(error)}") from error
    if not (folder := local(name)):
        raise UserError(f"minari did not fetch {name}. Try `minari download {name}`.")
    return folder
