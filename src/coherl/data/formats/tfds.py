"""Datasets by name, which tensorflow-datasets fetches and prepares. Reading them is `rl_unplugged`'s job."""

import contextlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from coherl import games
from coherl.errors import UserError, require, suggest
from coherl.support.messages import log

PREFIX = "tfds:"
EXAMPLE = f"{PREFIX}rlu_atari_checkpoints_ordered/Pong_run_1"
_NAME = re.compile(r"(rlu_atari(?:_checkpoints(?:_ordered)?)?)/(\w+)_run_([1-5])(:[0-9.]+)?")


def prepare(name: str) -> Path:
    """The folder of a dataset such as `EXAMPLE`, under TFDS_DATA_DIR. Fetches it unless it is there."""
    match = _NAME.fullmatch(name.removeprefix(PREFIX))
    if not match:
        raise UserError(
            f"{name} is not one of RL Unplugged's Atari datasets. Name one such as {EXAMPLE}."
        )
    game = games.find(match[2])
    require(game, f"{match[2]} is not an Atari game.{suggest(match[2], games.names())}")
    try:
        tfds = importlib.import_module("tensorflow_datasets")
        # It does not register these builders by itself.
        importlib.import_module("tensorflow_datasets.rl_unplugged")
    except ImportError as error:
        raise UserError(
            f"{name} needs tensorflow-datasets. Install the extra: pip install '.[tfds]'."
        ) from error
    try:
        with contextlib.redirect_stdout(sys.stderr):
            standard_name = f"{match[1]}/{game}_run_{match[3]}{match[4] or ''}"
            builder = tfds.builder(standard_name, data_dir=os.environ.get("TFDS_DATA_DIR"))
            if not builder.is_prepared():
                _require_fetchers(name, is_shuffled=not match[1].endswith("_ordered"))
                log.info(f"Fetching {name} into {builder.data_dir}. A run takes tens of gigabytes.")
                builder.download_and_prepare()
    except UserError:
        raise
    # TensorFlow's errors of the network and the disk have no narrower common class.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"tensorflow-datasets could not prepare {name}: {reason}") from error
    return Path(builder.data_dir)


def _require_fetchers(name: str, *, is_shuffled: bool) -> None:
    modules = ["tensorflow", "apache_beam"] if is_shuffled else ["tensorflow"]
    missing = [
        module.replace("_", "-") for module in modules if not importlib.util.find_spec(module)
    ]
    require(
        not missing,
        f"{name} is not on this machine yet. To fetch it, tensorflow-datasets needs: pip install {' '.join(missing)}\n"
        "If you have a prepared copy, point TFDS_DATA_DIR at it or name its folder.",
    )
