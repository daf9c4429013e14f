"""Arrays of other libraries, streams and memory maps."""

import errno
import io
import sys
import tempfile
import tracemalloc

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from scipy import sparse

from coherl import probe
from coherl.errors import UserError
from coherl.probe import matrix

FEATURES = np.maximum(np.random.default_rng(0).standard_normal((9000, 12), np.float32), 0)


class Tensor:
    """Refuses what a PyTorch tensor refuses."""

    def __init__(self, values, dtype="float32", requires_grad=True, device="cuda"):
        self._values, self.shape, self.dtype = values, values.shape, f"torch.{dtype}"
        self._state = {"dtype": dtype, "requires_grad": requires_grad, "device": device}

    def __getitem__(self, rows):
        return Tensor(self._values[rows], **self._state)

    def detach(self):
        return Tensor(self._values, **self._state | {"requires_grad": False})

    def cpu(self):
        return Tensor(self._values, **self._state | {"device": "cpu"})

    def float(self):
        return Tensor(self._values.astype(np.float32), **self._state | {"dtype": "float32"})

    def numpy(self):
        if (
            self._state["requires_grad"]
            or self._state["device"] != "cpu"
            or self._state["dtype"] == "bfloat16"
        ):
            raise TypeError(f"cannot convert {self._state}")
        return self._values

    def __array__(self, *_, **__):
        return self.numpy()


def one_buffer():
    buffer = np.empty((1000, 12), np.float32)
    for batch in np.split(FEATURES, 9):
        buffer[:] = batch
        yield buffer


class Loader:
    """Starts again in another order each time."""

    shift = -1

    def __iter__(self):
        self.shift += 1
        return iter(np.split(np.roll(FEATURES, self.shift, axis=0), 10))


UNEVEN = np.split(FEATURES, [1, 1, 8, 4096, 4097, 8999])
FORMS = {
    "JAX": lambda: jnp.asarray(FEATURES),
    "tensor": lambda: Tensor(FEATURES),
    "column order": lambda: np.asfortranarray(FEATURES),
    "big-endian": lambda: FEATURES.astype(">f8"),
    "sparse": lambda: sparse.coo_array(FEATURES),
    "nested lists": FEATURES.tolist,
    "list of rows": lambda: [Tensor(row) for row in FEATURES],
    "list of batches": lambda: UNEVEN,
    "generator": lambda: iter(UNEVEN),
    "mixed batches": lambda: (
        form(batch)
        for form, batch in zip(
            [Tensor, np.float64, jnp.asarray] * 2 + [np.float64], UNEVEN, strict=True
        )
    ),
    "one buffer": one_buffer,
    "shuffling loader": Loader,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(form):
    result, expected = probe.effective_dimension(FORMS[form]()), probe.effective_dimension(FEATURES)
    assert result.summary() == expected.summary()
    np.testing.assert_array_equal(result.leverage, expected.leverage)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: iter([tensor])])
def test_tensors_keep_their_precision(wrap):
    rounded = np.asarray(jnp.asarray(FEATURES, jnp.bfloat16))
    result = probe.effective_dimension(wrap(Tensor(rounded, "bfloat16")))
    assert result.precision == "bfloat16"
    assert result.d_eff == probe.effective_dimension(np.float64(rounded)).d_eff
    fine = 1 + 1e-9 * np.float64(FEATURES)  # float32 would make it constant
    assert probe.effective_dimension(wrap(Tensor(fine, "float64")), cutoff=1e-12).rank == 12


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "used up"),
        ([np.ones((0, 2))], "no rows"),
        ([np.ones((4, 2)), np.ones((4, 3))], "Batch 1 has 3 units"),
        ([np.ones(4)], "Batch 0 .* shape"),
        ([(np.ones((4, 2)), np.ones(4))], "Batch 0 must be one array"),
        ([np.ones((4, 2)), np.array([[1, 1], [1, np.nan]]), None], "Row 5 .* NaN, in column 1"),
        ([np.ones((2, 8))] * 3, "6 states for 8 features"),
    ],
)
def test_bad_streams(batches, message):
    with pytest.raises(UserError, match=message):
        probe.effective_dimension(iter(batches))


def test_a_full_disk_names_the_fix(monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
    with pytest.raises(UserError, match="TMPDIR"):
        probe.effective_dimension(iter([FEATURES]))


def test_a_stream_is_not_held_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rng = np.random.default_rng(0)
    tracemalloc.start()
    try:
        result = probe.effective_dimension(rng.random((1000, 64)) for _ in range(120))  # 61 MB
        assert tracemalloc.get_traced_memory()[1] < 25e6
    finally:
        tracemalloc.stop()
    assert (result.states, list(tmp_path.iterdir())) == (120_000, [])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the maps of the process")
@pytest.mark.parametrize("order", "CF")
def test_a_memory_map_does_not_stay_resident(tmp_path, order):
    path, features = tmp_path / "features.npy", np.tile(FEATURES, (2, 4))
    np.save(path, np.asarray(features, order=order))
    mapped = np.load(path, mmap_mode="r")
    result = probe.effective_dimension(np.asarray(mapped)[5:])
    assert [entry.rss for entry in psutil.Process().memory_maps() if entry.path == str(path)] == [0]
    assert result.summary() == probe.effective_dimension(features[5:]).summary()


@pytest.mark.parametrize("mode", ["c", "r+"])
def test_edits_to_a_memory_map_survive(tmp_path, mode):
    np.save(tmp_path / "features.npy", FEATURES)
    mapped = np.load(tmp_path / "features.npy", mmap_mode=mode)
    mapped[:, 0] = 0
    assert probe.effective_dimension(mapped).rank == 11
    np.testing.assert_array_equal(mapped, FEATURES * (np.arange(12) > 0))


def test_batches_of_several_types_keep_their_values():
    batches = [np.full((4, 2), 0.3, np.float32), np.full((4, 2), 0.1), np.ones((1, 2), np.uint8)]
    assert np.array_equal(matrix.of(batches).array, np.concatenate(batches))
