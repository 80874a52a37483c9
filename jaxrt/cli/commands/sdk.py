"""`jaxrt sdk`: what a C program needs to run a bundle."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from jaxrt.cli.io.sdk import LIBRARIES, sdk_files, write_sdk
from jaxrt.cli.io.terminal import note
from jaxrt.errors import InputError


def sdk(folder: Annotated[str, Argument(help="A new or empty folder, or an earlier SDK.")]) -> None:
    """Write the C header, the libraries, their sources and an example."""
    if "://" in folder:
        raise InputError(f"an SDK is written to a local folder, and {folder} is an address.")
    write_sdk(Path(folder), files := sdk_files())
    if all(name in files for name in LIBRARIES):
        print(f"wrote the header, the libraries, their sources and an example to {folder}. See its README.md")
        return
    print(f"wrote the header, the sources and an example to {folder}. See its README.md")
    note(
        "jaxrt was installed without a C++ compiler, so there are no libraries. "
        f"With one, `cmake -S {shlex.quote(folder)} -B build && cmake --build build` makes them"
    )
