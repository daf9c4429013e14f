"""Minari's datasets by id, which minari fetches. Reading them is `minari_data`'s job."""

import contextlib
import os
import re
import sys
from pathlib import Path

from coherl.data.formats import minari_data
from coherl.errors import UserError, require
from coherl.support.messages import log

PREFIX = "minari:"
ID = re.compile(r"([-\w]+/)*[-\w]+-v[0-9]+")


def local(name: str) -> Path | None:
    """The folder of the dataset with this id, if minari has it on this machine."""
    root = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    folder = Path(root, name)
    return folder if ID.fullmatch(name) and minari_data.holds(folder) else None


def prepare(name: str) -> Path:
    """The folder of `minari:ID`. minari downloads it unless it is there."""
    dataset_id = name.removeprefix(PREFIX)
    require(
        ID.fullmatch(dataset_id),
        f"{name} is not the id of a Minari dataset. Name one such as {PREFIX}atari/pong/expert-v0.",
    )
    if not local(dataset_id):
        minari = minari_data.library(name)
        log.info(f"Fetching {name}.")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                minari.download_dataset(dataset_id)
        except Exception as error:  # its servers' clients have no narrower common class
            reason = str(error).strip().partition("\n")[0][:300]
            raise UserError(f"minari could not fetch {dataset_id}: {reason}") from error
    if not (folder := local(dataset_id)):
        raise UserError(f"minari did not fetch {dataset_id}. Try `minari download {dataset_id}`.")
    return folder
