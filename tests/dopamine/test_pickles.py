import collections
import gzip
import os
import pickle
import struct

import numpy as np
import pytest
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st

from coherl.dopamine import pickles
from coherl.errors import UserError

from support import DOPAMINE

ARRAYS = [
    np.arange(6, dtype=np.float32).reshape(2, 3),
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.arange(4, dtype=">i2"),
    np.array(True),
]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("pickles") / "file"

    def read(content):
        path.write_bytes(content)
        return pickles.load(path)

    return read


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_and_arrays_come_back(load, protocol):
    plain = {"a": [1, 2.5, None, ("b", True)], 3: {"mean": np.float64(0.5), "count": np.int32(7)}}
    loaded, arrays = load(pickle.dumps((plain, ARRAYS), protocol))
    assert loaded == plain
    for ours, original in zip(arrays, ARRAYS, strict=True):
        np.testing.assert_array_equal(ours, original, strict=True)


def test_a_frozen_dict_is_a_dict(load):
    assert load(pickle.dumps(FrozenDict({"params": {"a": 1}}))) == {"params": {"a": 1}}


def test_a_numpy_number_from_python_2(load):
    dtype = b"cnumpy\ndtype\nU\x02f8K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    scalar = (
        b"\x80\x02cnumpy.core.multiarray\nscalar\n"
        + dtype
        + b"U\x08"
        + struct.pack("<d", -1.5)
        + b"\x86R."
    )
    assert load(scalar) == -1.5


def test_a_real_checkpoint_equals_what_pickle_reads(load):
    content = gzip.decompress((DOPAMINE / "checkpoints" / "dqn_adam.gz").read_bytes())
    ours, theirs = load(content), pickle.loads(content)
    for name in ("online_params", "target_params"):
        np.testing.assert_array_equal(
            *(each[name]["params"]["Dense_0"]["kernel"] for each in (ours, theirs))
        )
    assert ours["logs"] == theirs["logs"]


def test_code_is_named_and_never_run(load, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match="mkdir"):
        load(pickle.dumps({"logs": MakesAFolder()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "value", [collections.Counter(), np.array([None]), np.zeros(1, "i4,i4"), np.load]
)
def test_other_objects_are_refused(load, value):
    with pytest.raises(UserError, match="only plain data"):
        load(pickle.dumps(value))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b"ab.",  # a terabyte of bytes
        b"\x80\x04Nr" + struct.pack("<I", 2**32 - 1) + b".",  # a memo of four billion entries
        b"\x80\x04]q\x00h\x00a.",  # a list that holds itself
        pickle.dumps(ARRAYS)[:-20],
    ],
)
def test_damage_is_refused(load, content):
    with pytest.raises(UserError, match="cut off, damaged"):
        load(content)


def test_a_file_over_the_limit_is_not_read(tmp_path):
    with (tmp_path / "ckpt.0").open("wb") as file:
        file.truncate(pickles.MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match="1 GiB"):
        pickles.load(tmp_path / "ckpt.0")


def test_shared_parts_are_converted_once(load):
    nested = []
    for _ in range(100):
        nested = [nested, nested]
    first, second = load(pickle.dumps(nested))
    assert first is second


@settings(max_examples=60)
@given(
    st.dictionaries(st.integers(0, 10**4), st.integers(0, 255), min_size=1, max_size=4),
    st.sampled_from([2, 4, 5]),
)
def test_any_changed_bytes_give_data_or_a_users_error(load, changes, protocol):
    content = bytearray(pickle.dumps({"arrays": ARRAYS, "mean": np.float64(1)}, protocol))
    for place, byte in changes.items():
        content[place % len(content)] = byte
    try:
        assert "Call object" not in repr(load(content))
    except UserError as error:
        assert "file" in str(error)  # noqa: PT017
