"""A training run on disk: a saved session for each step, and beside them the weights that all share."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Mapping
from typing import IO, Any

from jaxrt.errors import CheckpointError
from jaxrt.formats.atomic import COMMITTED, current, sync_tree
from jaxrt.formats.limits import blame
from jaxrt.formats.orbax import RUN_WEIGHTS, read_manifest
from jaxrt.formats.orbax_library import orbax_api, orbax_call
from jaxrt.formats.paths import PathLike, absolute, is_remote
from jaxrt.formats.state import SavedState, encode_state, write_state

_LOCK, _DELETED, _ABANDONED = ".lock", ".deleted", ".abandoned"


class Run:
    """Reads and writes a run's folder. Under `jax.distributed`, every process makes the same calls."""

    def __init__(self, folder: PathLike, *, primary: bool) -> None:
        self.folder, self._primary = absolute(folder), primary
        self._lock: IO[bytes] | None = None
        self._checkpointer: Any = None

    def steps(self) -> list[int]:
        """The steps that were written to their end, oldest first. One may have been damaged since."""
        with blame(self.folder):
            entries = self.folder.iterdir() if self.folder.exists() else ()
            return sorted(int(entry.name) for entry in entries if entry.name.isdecimal() and _is_whole(entry))

    def path(self, step: int) -> Any:
        return self.folder / str(step)

    def fields(self, step: int) -> dict[str, Any]:
        """The manifest of a step."""
        with blame(self.path(step)):
            if (fields := read_manifest(self.path(step))) is None or fields["kind"] != "session":
                raise CheckpointError("it is damaged, or is not a step that jaxrt saved.")
            return fields

    def lock(self) -> bool:
        """Tries to become the only writer. The system lets go of the lock when the process dies."""
        if self._lock or not self._primary or is_remote(self.folder):
            return True
        with blame(self.folder, "write"):
            self.folder.mkdir(parents=True, exist_ok=True)
            file = open(self.folder / _LOCK, "ab")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        except OSError:
            pass  # Some network file systems have no locks.
        self._lock = file
        return True

    def write_weights(self, weights: Mapping[str, Any], digest: str) -> None:
        """Writes the shared weights, unless they are there."""
        path = self.folder / RUN_WEIGHTS
        with contextlib.suppress(CheckpointError, OSError, ValueError):
            if current(path).exists() and (read_manifest(current(path)) or {}).get("digest") == digest:
                return
        write_state(path, SavedState(weights=dict(weights), digest=digest))

    def start(self, saved: SavedState) -> None:
        """Starts to write a step. `finish` waits for it."""
        if saved.turns in self.steps():
            write_state(self.path(saved.turns), saved)  # Orbax would delete the old one first.
            return
        encoded = encode_state(saved)
        with blame(self.path(saved.turns), "write"), orbax_call():
            if self._checkpointer is None:
                self._remove(self.path(saved.turns))
                self._checkpointer = orbax_api().training.Checkpointer(
                    self.folder, cleanup_tmp_directories=True, lightweight_initialize=True
                )
            self._checkpointer.save_async(
                saved.turns, encoded.tree, force=True, custom_metadata=encoded.custom_metadata
            )

    def finish(self, step: int, keep: int | None) -> None:
        """Waits until `step` is safely on disk, and only then removes the oldest beyond `keep`."""
        with blame(self.path(step), "write"):
            try:
                with orbax_call():
                    if self._checkpointer is not None:
                        self._checkpointer.wait()
            except Exception:
                self._checkpointer = None  # It would repeat this failure at every later call.
                raise
            if self._primary and not is_remote(self.folder):
                sync_tree(self.path(step))
            for old in self.steps()[:-keep] if keep else ():
                self._remove(self.path(old))

    def abandon(self, step: int) -> None:
        """Takes a step out of the run, and keeps its files under another name."""
        with blame(self.path(step), "write"):
            if self._primary:
                names = (self.folder / f"{step}{_ABANDONED}{n or ''}" for n in range(1000))
                self.path(step).rename(next(name for name in names if not name.exists()))

    def close(self) -> None:
        checkpointer, lock, self._checkpointer, self._lock = self._checkpointer, self._lock, None, None
        with lock or contextlib.nullcontext():
            if checkpointer is not None:
                checkpointer.close()

    def __del__(self) -> None:
        if lock := getattr(self, "_lock", None):
            lock.close()

    def _remove(self, step: Any) -> None:
        """Unlists the step first, so that a kill cannot leave half of it in the run."""
        if not (self._primary and step.exists()):
            return
        if is_remote(step):
            (step / COMMITTED).unlink(missing_ok=True)
            step.rmtree()
        else:
            shutil.rmtree(self.folder / _DELETED, ignore_errors=True)
            os.rename(step, self.folder / _DELETED)
            shutil.rmtree(self.folder / _DELETED)


def _is_whole(step: Any) -> bool:
    # On a disk Orbax writes under another name and renames. In an object store it marks the end.
    return bool((step / COMMITTED).exists() if is_remote(step) else step.is_dir() and any(step.iterdir()))
