"""Runs realtime.cc against the installed library, on each instruction set that the processor has."""

import os
import subprocess
import sys
from pathlib import Path

from jaxrt import kernels

KERNELS = Path(kernels.__file__).parent
ARCHIVE = KERNELS / "lib/libjaxrt.a"


def check_real_time(program, cases):
    """Builds the driver at `program`, and gives what it printed. The library may print nothing."""
    source, wraps = (
        Path(__file__).with_suffix(".cc"),
        "-Wl,--wrap=pthread_mutex_lock,--wrap=__cxa_guard_acquire",
    )
    flags = ["-std=c++17", "-Wall", "-Werror", f"-I{KERNELS / 'csrc/include'}", "-pthread", wraps]
    subprocess.run(["c++", *flags, source, ARCHIVE, "-o", program], check=True)
    printed = ""
    for instructions in kernels.instruction_sets():
        environment = os.environ | {"JAXRT_KERNELS": instructions}
        result = subprocess.run([program, *cases], env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, ""), result
        assert result.stdout.splitlines() == [f"{case.stem}.jaxrt: clean on {instructions}" for case in cases]
        printed += f"{instructions}: {len(cases)} bundles are clean\n"
    return printed


if __name__ == "__main__":
    program, *cases = map(Path, sys.argv[1:])
    print(check_real_time(program, cases), end="")
