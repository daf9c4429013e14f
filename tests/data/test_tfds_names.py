import importlib.util
import json
import sys

import pytest

from coherl import replay
from coherl.errors import UserError

import writers

NAME = "tfds:rlu_atari_checkpoints_ordered/Asterix_run_1"
HAS_TENSORFLOW = bool(importlib.util.find_spec("tensorflow"))


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """An empty TFDS_DATA_DIR. tensorflow-datasets looks at local files only, never at Google's hosts."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    return tmp_path


def test_a_prepared_dataset_opens_by_name(data_dir, coherl):
    writers.copy(writers.ORDERED.parents[1], data_dir / "rlu_atari_checkpoints_ordered")
    info = json.loads(coherl("data", "info", NAME.replace("Asterix", "asterix"), "--json").out)
    assert (info["format"], info["game"], info["frames"], info["episodes"]) == (
        "tfds",
        "Asterix",
        598,
        4,
    )


@pytest.mark.skipif(HAS_TENSORFLOW, reason="TensorFlow is installed")
def test_fetching_without_tensorflow_says_so():
    with pytest.raises(UserError, match="pip install tensorflow"):
        replay.load(NAME)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match=r"pip install '\.\[tfds\]'"):
        replay.load(NAME)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tfds:mnist", "such as"),
        ("tfds:rlu_atari/Astrix_run_1", "mean Asterix"),
        ("rlu_atari/Pong_run_1", "write tfds:"),
    ],
)
def test_a_wrong_name_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        replay.load(name)
