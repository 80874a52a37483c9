import ml_dtypes
import numpy as np
from flax import serialization

from jaxrt import open_checkpoint
from tests.formats.files import assert_holds, assert_refused

VALUES = np.arange(1, 301, dtype=np.float32).reshape(3, 100)


def test_arrays_are_tensors_and_python_numbers_are_scalars(tmp_path):
    arrays = {"half": VALUES.astype(ml_dtypes.bfloat16).T, "count": np.int32(4), "empty": VALUES[:0]}
    scalars = {"step": 2**40, "minus": -3, "low": -1000, "rate": 0.1, "done": False}
    tree = {**arrays, **scalars, "layers": [{"w": VALUES}], "name": "x" * 40, "none": None}
    (tmp_path / "m").write_bytes(serialization.to_bytes(tree))
    assert_holds(tmp_path / "m", arrays | {"layers.0.w": VALUES})
    with open_checkpoint(tmp_path / "m") as checkpoint:
        assert (checkpoint.scalars, checkpoint.metadata) == (scalars, {"name": "x" * 40})


def test_chunked_arrays_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    (tmp_path / "m").write_bytes(serialization.to_bytes({"w": VALUES}))
    assert_holds(tmp_path / "m", {"w": VALUES})


def test_nesting_is_limited_to_100_levels(tmp_path):
    leaf = serialization.msgpack_serialize(VALUES)
    (tmp_path / "m").write_bytes(b"\x81\xa1a" * 100 + leaf)
    assert_holds(tmp_path / "m", {".".join("a" * 100): VALUES})
    for depth in (101, 100_000):
        (tmp_path / "m").write_bytes(b"\x81\xa1a" * depth + leaf)
        assert_refused(tmp_path / "m", "deeper than the limit of 100")


def test_a_count_that_the_file_cannot_hold_is_refused(tmp_path):
    (tmp_path / "m").write_bytes(b"\xdd\xff\xff\xff\xff")
    assert_refused(tmp_path / "m", "needs 4,294,967,295 bytes")
