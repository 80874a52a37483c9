"""What a command works on: the plan of a config, of a run folder or of an export."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrt.cli.build import RUN_CONFIG, build_function
from jaxrt.cli.config import Config, ModelSection, StreamSection, read_config
from jaxrt.cli.io.bundles import refuse_bundle
from jaxrt.cli.io.terminal import note
from jaxrt.errors import InputError
from jaxrt.formats.saved.artifact import is_artifact
from jaxrt.runtime import Plan, PulsedPlan
from jaxrt.tensor import Signature

METADATA_KEY = "jaxrt.cli"


@dataclasses.dataclass(frozen=True)
class Subject:
    """A plan, and what it takes to feed it from files. `config` is `None` for an exported plan."""

    plan: Plan
    config: Config | None
    names: Sequence[str]
    """Of the flat inputs."""
    tokenizer: str | None = None
    sample_rate: int | None = None

    @property
    def signature(self) -> Signature:
        return self.plan.signature

    @property
    def is_exported(self) -> bool:
        """Such a plan is one opaque operation, so neither a description nor a walk can look inside."""
        return self.config is None

    @property
    def metadata(self) -> dict[str, Any]:
        """What an export or a bundle must keep, to take the same files as its config."""
        return {METADATA_KEY: {key: getattr(self, key) for key in ("names", "tokenizer", "sample_rate")}}

    @property
    def symbol(self) -> str:
        """The symbol that stands for time, if there is any."""
        return self.plan.symbol if isinstance(self.plan, PulsedPlan) else self._stream.symbol

    @property
    def _stream(self) -> StreamSection:
        return self.config.stream if self.config and self.config.stream else StreamSection()

    def pulsed(self) -> PulsedPlan:
        if isinstance(self.plan, PulsedPlan):
            return self.plan
        if self.is_exported:
            raise InputError("this plan was not exported as a stream. Export it with --pulse.")
        if self.symbol not in self.plan.signature.symbols:
            raise InputError(
                f"the inputs {self.plan.signature} have no {self.symbol} to stream along. "
                "Write time as a symbol, and name it as `symbol:` under `stream:`."
            )
        stream = self._stream
        return self.plan.pulse(self.symbol, stream.pulse, stream.capacity, mask_value=stream.mask_value)


def open_subject(source: Path, device: str | None = None, *, trained: bool = True) -> Subject:
    """With `trained=False`, a config whose run has not begun gives its initial weights, and no error."""
    refuse_bundle(source, "the config that it was made from")
    if is_artifact(source):
        plan = Plan.load(source, device=device)
        numbered = {"names": [f"arr_{index}" for index in range(len(plan.signature.specs))]}
        return Subject(plan, None, **plan.metadata.get(METADATA_KEY, numbered))
    if source.is_dir() and not (source / RUN_CONFIG).exists():
        raise InputError(f"{source} has neither a run's {RUN_CONFIG} nor an exported plan's plan.json.")
    config = read_config(source / RUN_CONFIG if source.is_dir() else source)
    options: dict[str, Any] = config.plan.model_dump() | ({"device": device} if device else {})
    plan = Plan(build_function(_served(config, source, trained)), *config.inputs.values(), **options)
    sample_rate = config.stream.sample_rate if config.stream else None
    return Subject(
        plan, config, list(config.inputs), config.tokenizer or config.model.pretrained, sample_rate
    )


def sizes_for(plan: Plan, given: Mapping[str, int]) -> dict[str, int]:
    """A size for every symbol: the one given, or else the plan's example."""
    return plan.example_sizes | plan.signature.check_sizes(given)


def arguments_for(plan: Plan, arrays: Sequence[Any]) -> Any:
    """Flat inputs, in the structure that the plan takes."""
    return jax.tree.unflatten(plan.signature.structure, arrays)


def sizes_of(plan: Plan, arrays: Sequence[Any]) -> dict[str, int]:
    return plan.signature.solve(tuple(array.shape for array in arrays))


def _served(config: Config, source: Path, trained: bool) -> ModelSection:
    """A config that trains its model serves the newest step of that run."""
    if config.train is None:
        return config.model
    if (folder := config.train.folder).exists():
        return config.model.model_copy(update={"checkpoint": str(folder), "prefix": "model"})
    if trained:
        raise InputError(f"{folder} does not exist yet. Run scripts/train.py {source} first.")
    note(f"{folder} does not exist yet, so the model has its initial weights")
    return config.model
