import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxrt import CheckpointError, RawTensor, SrcDtype

VALUES = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def test_only_data_keeps_what_it_read():
    calls = []
    raw = RawTensor("w", (2, 3), SrcDtype.FLOAT32, lambda: calls.append(1) or VALUES.copy())
    assert (raw.nbytes, raw.renamed("v").name, calls) == (24, "v", [])
    raw.numpy(), raw.read()
    assert len(calls) == 2
    assert raw.data == raw.data == VALUES.tobytes() and raw.data.readonly
    assert_array_equal(raw.numpy(), VALUES, strict=True)
    assert len(calls) == 3


def test_each_array_is_aligned_and_belongs_to_its_caller():
    source = VALUES.copy()
    for raw in (RawTensor.from_array("w", source), RawTensor("w", (2, 3), "float32", source)):
        array = raw.numpy()
        array[...] = 0
        assert array.ctypes.data % 64 == 0
        assert_array_equal(raw.numpy(), VALUES)


def test_data_is_row_major_and_little_endian_whatever_the_array_was():
    raw = RawTensor.from_array("w", VALUES.astype(">f4").T[::-1])
    buffer = np.empty(24, np.uint8)
    raw.read_into(buffer)
    assert raw.data == buffer.tobytes() == VALUES.T[::-1].tobytes()


def test_a_part_is_a_flat_range_of_whole_blocks():
    assert_array_equal(RawTensor("w", (2, 3), "float32", VALUES).part(1, 4).numpy(), [2, 3, 4])
    blocks = RawTensor("w", (2, 32), "Q8_0", bytes(range(68)))
    assert blocks.part(32, 64).data == bytes(range(34, 68)) and blocks.part(1, 33) is None


def test_a_mapped_tensor_must_be_what_it_declares():
    raw = RawTensor.from_array("w", VALUES)
    assert_array_equal(raw.map(np.transpose, name="t", shape=(3, 2)).numpy(), VALUES.T)
    with pytest.raises(CheckpointError, match=r"gave float32\[3, 2\], not float32\[2, 3\]"):
        raw.map(np.transpose).numpy()


def test_data_of_the_wrong_size_or_type_is_refused():
    with pytest.raises(CheckpointError, match="takes 24 bytes, but its data has 4"):
        RawTensor("w", (2, 3), "float32", bytes(4))
    with pytest.raises(CheckpointError, match="not a type that a tensor can have"):
        RawTensor.from_array("w", np.array(["text"]))
