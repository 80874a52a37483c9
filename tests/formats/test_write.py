import json
import math
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from jaxrt import CheckpointError, RawTensor, SrcDtype, open_checkpoint
from jaxrt.formats import orbax_api, write_checkpoint
from tests.formats.files import ARRAYS, assert_holds, assert_refused

SUFFIXES = [".safetensors", ".npz", ".gguf", ".orbax"]
SCALARS = {"step": 7, "huge": 10**30, "rate": 0.1, "limit": math.inf, "done": True}
SAMPLES = Path(__file__).parent / "samples"


def random_array(random, dtype):
    """Random bits, of an odd shape, laid out oddly in memory."""
    shape = random.choice([0, 1, 2, 3, 5], random.integers(6), p=[0.08, 0.23, 0.23, 0.23, 0.23])
    top = (
        2 if dtype is SrcDtype.BOOL else 4 if dtype.value[-1] in "24" or "float6" in dtype.value[:7] else 256
    )
    top = top if dtype.numpy.itemsize == 1 else 256
    array = random.integers(0, top, dtype.nbytes(shape.tolist()), np.uint8).view(dtype.numpy).reshape(shape)
    array = array.transpose(random.permutation(array.ndim))
    return array[(*(slice(None, None, random.choice([1, -1, 2])) for _ in shape), ...)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_dtype_and_odd_shape_comes_back_bit_for_bit(suffix, tmp_path):
    random = np.random.default_rng(SUFFIXES.index(suffix))
    dtypes = [dtype for dtype in SrcDtype if not dtype.quantized]
    arrays = {f"{dtype.value}.{i}": random_array(random, dtype) for dtype in dtypes for i in range(4)}
    arrays |= {f"{dtype.value}.scalar": np.ones((), dtype.numpy) for dtype in dtypes}
    arrays |= dict.fromkeys(["", "..", "a/b", "/a", "é \n%2F", "a.npy", "a.__lock", "x" * 300], np.arange(2))
    write_checkpoint(tmp_path / f"m{suffix}", open_checkpoint(arrays))
    assert_holds(open_checkpoint(tmp_path / f"m{suffix}").leaves(), arrays)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_scalars_and_metadata_survive_here_and_in_the_first_stored_version(suffix, tmp_path):
    path = tmp_path / "new" / f"m{suffix}"
    write_checkpoint(path, open_checkpoint(ARRAYS), scalars=SCALARS, metadata={"by": "me"}, framework="torch")
    for source in (path, SAMPLES / f"tensors-v1{suffix}"):
        checkpoint = open_checkpoint(source).leaves()
        assert_holds(checkpoint, ARRAYS)
        assert json.dumps(checkpoint.scalars) == json.dumps(SCALARS)
        assert (checkpoint.metadata["by"], checkpoint.framework) == ("me", "torch")


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        (".safetensors", safetensors.numpy.load_file),
        (".npz", lambda path: dict(np.load(path))),
        (".gguf", lambda path: {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}),
        ("", lambda path: orbax_api().load(path)),
    ],
)
def test_each_formats_own_library_reads_the_result(suffix, read, tmp_path):
    arrays = ARRAYS | {
        "transposed": ARRAYS["fc.weight"].T,
        "scalar": np.float32(2),
        "odd": np.ones(3, np.int8),
    }
    write_checkpoint(tmp_path / f"m{suffix}", open_checkpoint(arrays), scalars=SCALARS)
    found = read(tmp_path / f"m{suffix}")
    assert set(found) <= {*arrays, *SCALARS}
    for name, array in arrays.items():
        assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_blocks_stay_in_gguf_and_become_float32_elsewhere(suffix, tmp_path):
    blocks = gguf.quants.quantize(np.linspace(-1, 2, 64, dtype=np.float32), gguf.GGMLQuantizationType.Q8_0)
    raw = RawTensor("w", (2, 32), SrcDtype.Q8_0, blocks)
    write_checkpoint(tmp_path / f"m{suffix}", {"w": raw})
    back = open_checkpoint(tmp_path / f"m{suffix}").leaves()["w"]
    assert back.dtype.value == ("Q8_0" if suffix == ".gguf" else "float32")
    assert_array_equal(back.numpy(), raw.numpy())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_write_leaves_the_old_checkpoint_and_nothing_else(suffix, tmp_path):
    path = tmp_path / f"m{suffix}"
    write_checkpoint(path, open_checkpoint(ARRAYS))
    with pytest.raises(CheckpointError, match=f"cannot write .*m{suffix}.*takes 8 bytes"):
        write_checkpoint(path, {**open_checkpoint(ARRAYS), "short": RawTensor("", (8,), "uint8", bytes)})
    assert_holds(open_checkpoint(path).leaves(), ARRAYS)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES[:3])
def test_a_file_is_written_one_tensor_at_a_time(suffix, tmp_path):
    size = 1 << 19
    tensors = {str(i): RawTensor("", (size,), "int8", lambda: np.ones(size, np.int8)) for i in range(16)}
    tracemalloc.start()
    try:
        write_checkpoint(tmp_path / f"m{suffix}", tensors)
        assert tracemalloc.get_traced_memory()[1] < 4 * size
    finally:
        tracemalloc.stop()


def test_a_link_is_written_through_and_permissions_are_kept(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (tmp_path / "m.npz").symlink_to(real)
    write_checkpoint(tmp_path / "m.npz", open_checkpoint(ARRAYS))
    assert_holds(real, ARRAYS)
    assert real.stat().st_mode & 0o777 == 0o600


def test_a_path_that_cannot_take_the_file_is_refused(tmp_path):
    (tmp_path / "m.npz").mkdir()
    with pytest.raises(CheckpointError, match="something other than a file"):
        write_checkpoint(tmp_path / "m.npz", {})
    with pytest.raises(CheckpointError, match="reserves the name"):
        write_checkpoint(tmp_path / "m.safetensors", open_checkpoint({"__metadata__": np.ones(1)}))
    assert_refused(tmp_path / "m.safetensors", "No such file")
