"""What the built library promises of its machine code. `scripts/check-native` has the slower checks."""

import platform
import re
import shutil
import subprocess

import pytest

from tests.native.drivers.cases import write_case
from tests.native.drivers.realtime import ARCHIVE, check_real_time

pytestmark = pytest.mark.skipif(
    not (
        ARCHIVE.exists() and platform.libc_ver()[0] == "glibc" and all(map(shutil.which, ("c++", "objdump")))
    ),
    reason="needs the built library, glibc, a compiler and binutils",
)


def output(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def wider_objects(folder):
    """The archive's objects for AVX2 and AVX-512, each with its namespace. Several share one name."""
    names = output("ar", "t", ARCHIVE).split()
    for i, name in enumerate(names):
        output("ar", "xN", str(names[: i + 1].count(name)), ARCHIVE, name, cwd=folder)
        if found := re.search(
            r"jaxrt_avx\d+(?=::\w+_kernel)", output("nm", "-C", "--defined-only", folder / name)
        ):
            yield folder / name, found[0]


def leaks(path, namespace):
    """The functions with wider instructions that other objects may define too."""
    found = []
    for name in re.findall(r" W (\S+)", output("nm", path)):
        if f"{len(namespace)}{namespace}" not in name:
            code = output("objdump", "--no-show-raw-insn", f"--disassemble={name}", path)
            found += [name] * bool(re.search(r":\t[vk]\w+", code))
    return found


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has wider instruction sets")
def test_the_linker_cannot_give_wider_code_to_an_older_processor(tmp_path):
    found = {(path.name, space): leaks(path, space) for path, space in wider_objects(tmp_path)}
    if not found:
        pytest.skip("only the portable kernels are built")
    assert not {key: names for key, names in found.items() if names}

    (source := tmp_path / "leak.cc").write_text(
        "template <class T> T twice(T x) { return x + x; }\nfloat y = twice(2.0f);"
    )
    output("c++", "-mavx2", "-c", source, cwd=tmp_path)
    assert leaks(tmp_path / "leak.o", "jaxrt_avx2") == ["_Z5twiceIfET_S0_"]


def test_no_code_runs_when_the_library_loads():
    """It might be too wide for the processor, or come after a user's own constructor opens a bundle."""
    sections = output("objdump", "-h", ARCHIVE)
    assert ".text" in sections and ".init_array" not in sections


@pytest.mark.slow
def test_real_time_calls_keep_the_float_mode_and_never_allocate_lock_or_call_the_system(tmp_path):
    cases = [write_case(tmp_path, name) for name in ("masked", "int8")]
    assert "portable: 2 bundles are clean" in check_real_time(tmp_path / "realtime", cases)
