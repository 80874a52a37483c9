"""Saves a training run in the background, and resumes it."""

import json
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

import jax

from jaxrt.errors import CheckpointError, Error
from jaxrt.formats import SavedState, read_state
from jaxrt.formats.run import Run
from jaxrt.runtime.plan import Plan
from jaxrt.runtime.session import BaseSession, Session
from jaxrt.runtime.state import FrozenSimpleState
from jaxrt.runtime.stored import to_saved


class Checkpoints:
    """A folder of saved sessions, one for each step, numbered by `session.turns`.

    Only the newest `keep` steps stay. Use it in a `with` block, which waits for the last save. While
    it is open, another `Checkpoints` on the folder can read but not resume or save. An error in the
    background is raised by the next call.
    """

    def __init__(self, folder: str | os.PathLike[str], keep: int | None = None) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise Error(f"keep is a number of steps, at least 1, or None for all; not {keep!r}.")
        self._run, self._keep = Run(folder, primary=jax.process_index() == 0), keep
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="jaxrt-checkpoints")
        self._pending: Callable[[], object] | None = None
        self._went_back: int | None = None
        self._closed = False
        if self._run.folder.exists() and not os.access(self._run.folder, os.W_OK):
            return
        self._run.lock()

    @property
    def steps(self) -> list[int]:
        """The saved steps, oldest first, once any save under way has ended."""
        self.wait()
        return self._run.steps()

    def save(self, session: BaseSession, metadata: Any = None) -> None:
        """Starts to save the session as it is now, with `metadata`, which is anything that JSON takes."""
        try:
            facts = json.loads(json.dumps({"metadata": metadata}, default=_plain))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"the metadata cannot be stored as JSON: {error}") from None
        self._become_writer()
        frozen = session.freeze()
        step, steps = int(frozen.turns), self._run.steps()
        if steps and step < steps[-1] and self._went_back is None:
            raise CheckpointError(
                f"{self._run.folder} has step {steps[-1]}, and this session is at {step}. Carry on with "
                "resume(plan), go back with restore(plan, step), or save in another folder."
            )
        if jax.process_count() > 1:
            # Processes must issue their collectives in one order, so these stay on the caller's thread.
            self._start(frozen, facts, steps)
            self._pending = lambda: self._run.finish(step, self._keep)
        else:
            job: Future[None] = self._writer.submit(self._write, frozen, facts, steps)
            self._pending = job.result

    def resume(self, plan: Plan) -> Session:
        """A session at the newest step, or a fresh one if there is none."""
        self._become_writer()
        steps = self._run.steps()
        if not steps:
            return plan.session()
        try:
            saved = read_state(self._run.path(steps[-1]))
        except CheckpointError as error:
            way_back = (
                f"To go back one step, move that folder away, or call restore(plan, {steps[-2]})."
                if len(steps) > 1
                else "It is the only step. To start again from zero, move that folder away."
            )
            raise CheckpointError(f"cannot resume from step {steps[-1]}: {error}\n{way_back}") from error
        return plan._restored(saved, str(self._run.path(steps[-1])), check_weights=True)

    def restore(self, plan: Plan, step: int) -> Session:
        """A session at `step`. The next save renames any later steps to `STEP.abandoned`."""
        session = plan.restore(self._run.path(self._known(step)))
        self._went_back = step
        return session

    def metadata(self, step: int) -> Any:
        """The metadata that was saved with `step`."""
        return self._run.fields(self._known(step))["facts"].get("metadata")

    def wait(self) -> None:
        """Returns when the last save is on disk, or raises its error."""
        if pending := self._pending:
            try:
                pending()
            except Exception:  # After an interrupt the save is still under way.
                self._pending = None
                raise
            self._pending = None

    def close(self) -> None:
        """Waits for the last save, and lets another writer have the folder."""
        try:
            self.wait()
        finally:
            self._closed = True
            self._writer.shutdown()
            self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _known(self, step: int) -> int:
        if step not in (steps := self.steps):
            raise CheckpointError(f"{self._run.folder} has no step {step}; it has {steps[-10:]}.")
        return step

    def _become_writer(self) -> None:
        if self._closed:
            raise CheckpointError("these checkpoints are closed. Open the folder again.")
        self.wait()
        if not self._run.lock():
            raise CheckpointError(
                f"another trainer is using {self._run.folder}. Stop that one, or use another folder."
            )

    def _write(self, frozen: FrozenSimpleState, facts: dict[str, Any], steps: list[int]) -> None:
        self._start(frozen, facts, steps)
        self._run.finish(int(frozen.turns), self._keep)

    def _start(self, frozen: FrozenSimpleState, facts: dict[str, Any], steps: list[int]) -> None:
        weights = frozen.plan._engine.weights
        saved = replace(to_saved(frozen, weights, with_weights=False), facts=facts)
        kept = [step for step in steps if self._went_back is None or step <= self._went_back]
        if kept:
            self._check_same_model(saved, kept[-1])
        for step in steps[len(kept) :]:
            self._run.abandon(step)
        self._went_back = None
        if weights:
            self._run.write_weights(weights, saved.digest)
        self._run.start(saved)

    def _check_same_model(self, saved: SavedState, step: int) -> None:
        fields = self._run.fields(step)
        theirs = {leaf["name"]: leaf for leaf in fields["leaves"] if leaf["group"] == "tensors"}
        alike = theirs.keys() == saved.tensors.keys() and all(
            tuple(theirs[name]["shape"][: leaf.ndim]) == leaf.shape for name, leaf in saved.tensors.items()
        )
        if not alike or fields["digest"] != saved.digest:
            raise CheckpointError(
                f"{self._run.folder} holds a run of another model, or of other weights. Save in a new folder."
            )


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
