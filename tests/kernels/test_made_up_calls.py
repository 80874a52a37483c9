import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from jaxrt import kernels

FOLDER = Path(kernels.__file__).parent


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    library = FOLDER / "lib/libjaxrt.a"
    if not library.exists() or not shutil.which("c++"):
        pytest.skip("the kernels are not built, or there is no compiler")
    path, source = tmp_path_factory.mktemp("calls") / "program", Path(__file__).with_name("made_up_calls.cc")
    flags = ["-std=c++17", "-O1", "-pthread", f"-I{FOLDER}/csrc", f"-I{FOLDER}/csrc/include"]
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        flags.append("-fsanitize=address,undefined")
    subprocess.run(["c++", *flags, source, library, "-o", path], check=True)
    return path


def test_a_damaged_call_is_refused_or_stays_within_its_buffers(instructions, program):
    done = subprocess.run([program, instructions, "270"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    refused, _, ran = map(int, re.findall(r"\d+", done.stdout))
    assert refused > 1000 and ran > 500
