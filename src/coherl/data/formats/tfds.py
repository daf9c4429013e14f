"""Datasets by name, which tensorflow-datasets fetches and prepares. Reading them is `rl_unplugged`'s job."""

import contextlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from coherl import games
from coherl.data.formats.streams import first_line
from coherl.errors import UserError, require, suggest
from coherl.support.messages import log

PREFIX = "tfds:"
_NAME = re.compile(r"(rlu_atari(?:_checkpoints(?:_ordered)?)?)/(\w+)(_run_[1-5](?::[0-9.]+)?)")


def prepare(name: str) -> Path:
    """The dataset's folder under TFDS_DATA_DIR. Fetches it unless it is there."""
    if not (match := _NAME.fullmatch(name)):
        raise UserError(f"{name} is no dataset such as rlu_atari_checkpoints_ordered/Pong_run_1.")
    game = games.find(match[2])
    require(game, f"{match[2]} is not an Atari game.{suggest(match[2], games.names())}")
    require(importlib.util.find_spec("tensorflow_datasets"), f"{name} needs pip install '.[tfds]'.")
    fetchers = ["tensorflow"] if match[1].endswith("_ordered") else ["tensorflow", "apache_beam"]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            tfds = importlib.import_module("tensorflow_datasets")
            importlib.import_module("tensorflow_datasets.rl_unplugged")  # registers the builders
            root = os.environ.get("TFDS_DATA_DIR")
            builder = tfds.builder(f"{match[1]}/{game}{match[3]}", data_dir=root)
            if not builder.is_prepared():
                require(
                    all(map(importlib.util.find_spec, fetchers)),
                    f"it is not under TFDS_DATA_DIR, and fetching needs pip install {' '.join(fetchers)}",
                )
                log.info(f"Fetching {name} into {builder.data_dir}. A run takes tens of gigabytes.")
                builder.download_and_prepare()
    except Exception as error:  # TensorFlow's errors of the network have no narrower common class
        raise UserError(f"Cannot prepare {name}: {first_line(error)}") from error
    return Path(builder.data_dir)
