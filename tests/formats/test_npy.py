import zipfile

import ml_dtypes
import numpy as np
import pytest

from jaxrt import open_checkpoint
from tests.formats.files import assert_holds, assert_refused

VALUES = np.arange(1, 25).reshape(2, 3, 4)


@pytest.mark.parametrize("dtype", ["<f4", ">f8", ">c8", ">u2", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_either_order_and_byte_order_is_read(order, dtype, tmp_path):
    array = np.asarray(VALUES, dtype, order=order)
    for version in ((1, 0), (2, 0), (3, 0)):
        with (tmp_path / "a").open("wb") as file:
            np.lib.format.write_array(file, array, version)
        assert_holds(tmp_path / "a", {"": array})
    np.savez_compressed(tmp_path / "a.npz", a=array)
    assert_holds(tmp_path / "a.npz", {"a": array})


def test_bfloat16_is_read_as_jax_reads_it(tmp_path):
    np.save(tmp_path / "a.npy", VALUES.astype(ml_dtypes.bfloat16))
    assert_holds(tmp_path / "a.npy", {"": VALUES.astype(ml_dtypes.bfloat16)})


def test_a_member_larger_than_the_inflaters_window_is_read(tmp_path):
    array = np.random.default_rng(0).integers(0, 3, 1 << 19)
    np.savez_compressed(tmp_path / "a.npz", a=array, zeros=0 * array)
    assert_holds(tmp_path / "a.npz", {"a": array, "zeros": 0 * array})


def test_text_and_objects_are_not_tensors(tmp_path):
    np.savez(tmp_path / "a.npz", a=VALUES, text=np.array(["a"]), objects=np.array([{}]))
    assert_holds(tmp_path / "a.npz", {"a": VALUES})
    assert set(open_checkpoint(tmp_path / "a.npz").skipped) == {"text", "objects"}
    np.save(tmp_path / "a.npy", np.array([{}]))
    assert_refused(tmp_path / "a.npy", "pickled objects")


def test_a_changed_byte_fails_the_checksum(tmp_path):
    np.savez(tmp_path / "a.npz", a=np.full(4096, 0x55, np.uint8))
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes().replace(b"UUUU", b"UUUV", 1))
    assert_refused(tmp_path / "a.npz", "does not match its checksum")


def test_a_size_that_the_file_cannot_hold_is_refused(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        )
    assert_refused(tmp_path / "a", "needs 4,000,000,000,000 bytes")
    with zipfile.ZipFile(tmp_path / "b", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a", "a.npy")
        archive.getinfo("a.npy").file_size = 5 * 10**12
    assert_refused(tmp_path / "b", "cannot hold the 5,000,000,000,000 bytes")


def test_a_zip_file_of_something_else_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    assert_refused(tmp_path / "a.zip", "It holds notes.txt")
