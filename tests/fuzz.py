"""Fuzzes the parsers of datasets: `python tests/fuzz.py TARGET -max_total_time=60`, after `pip install atheris`.

A target may succeed or raise UserError; anything else is a finding. atheris saves it in fixtures/fuzz/TARGET/.
"""

import contextlib
import functools
import gzip
import io
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

with contextlib.ExitStack() as instrumented:
    if __name__ == "__main__":
        import atheris

        instrumented.enter_context(atheris.instrument_imports(include=["coherl", "pickletools"]))
    from coherl.batch import Spec
    from coherl.data import formats, store
    from coherl.data.formats import dqn_replay, npy, records
    from coherl.data.rows import Columns, Rows
    from coherl.errors import UserError

import writers
from support import FIXTURES

FINDINGS = FIXTURES / "fuzz"


def _read_all(folder):
    source = formats.open_source(folder)
    for span in source.select(100):
        list(source.frames(span.shard, source.outline(span)[0]))


def _write(path, content):
    path.write_bytes(content)
    return path


def array(content, folder):
    npy.open_array(_write(folder / "array", content)).whole()


def episode_ends(content, folder):
    np.zeros(60)[dqn_replay.read_episode_ends(_write(folder / "ends", content), 60)]


def framing(content, folder):
    list(records.scan(_write(folder / "records", content)))


def episode(content, folder):
    """Inside a sound frame, which no mutation would otherwise get past."""
    _write(folder / "run_1-00000-of-00001", writers.tfrecord([content]))
    _read_all(folder)


def dataset_info(content, folder):
    _write(folder / "rlu_atari-train.tfrecord-00000-of-00001", writers.tfrecord([_episode()]))
    _write(folder / "dataset_info.json", content)
    _read_all(folder)


def manifest(content, folder):
    if not (folder / "index.bin").exists():
        _store(folder)
    _write(folder / store.MANIFEST, content)
    _read_all(folder)


@functools.cache
def _episode():
    return writers.example(writers.raw_features(writers.play([2])[0]))


def _store(folder):
    with store.Writer(folder, Spec(4), "Pong") as writer:
        writer.append(Rows(np.zeros((2, 84, 84), np.uint8), Columns(*np.zeros((3, 2)))))
        return json.dumps(writer.commit({}, [1, 1])).encode()


def seeds(target, folder):
    np.save(saved := io.BytesIO(), np.arange(6).reshape(3, 2))
    info = {
        "name": "rlu_atari",
        "configName": "Pong_run_1",
        "splits": [{"name": "train", "shardLengths": ["1"]}],
    }
    plain = {
        array: saved.getvalue(),
        episode_ends: gzip.decompress(
            (FIXTURES / "time_limits/episode_end_indices_ckpt.7.gz").read_bytes()
        ),
        framing: writers.tfrecord([b"one", b""]),
        episode: _episode(),
        dataset_info: json.dumps(info).encode(),
        manifest: _store(folder),
    }[target]
    return [plain, gzip.compress(plain)] if target in (array, framing) else [plain]


TARGETS = {
    target.__name__: target
    for target in (array, episode_ends, framing, episode, dataset_info, manifest)
}


def attempt(target, folder, content):
    with contextlib.suppress(UserError), warnings.catch_warnings(action="error"):
        target(content, folder)


if __name__ == "__main__":
    name, *options = sys.argv[1:]
    (FINDINGS / name).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as scratch:
        for number, seed in enumerate(seeds(TARGETS[name], Path(scratch) / "seed")):
            _write(Path(corpus) / str(number), seed)
        atheris.Setup(
            [sys.argv[0], corpus, f"-artifact_prefix={FINDINGS / name}/", "-timeout=10", *options],
            functools.partial(attempt, TARGETS[name], Path(scratch)),
        )
        atheris.Fuzz()
