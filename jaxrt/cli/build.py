"""From a config, a run folder or an exported plan to something that a command can run."""

import importlib
import importlib.util
import inspect
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxrt.cli.config import Config, ModelSection, StreamSection, read_config
from jaxrt.errors import Error, InputError
from jaxrt.formats.artifact import is_artifact
from jaxrt.runtime import Plan, PulsedPlan

RUN_CONFIG = "config.yaml"
"""The config that serves a run folder, which training writes there."""

Source = Annotated[Path, Argument(metavar="CONFIG", help="A YAML config, a run folder or an exported plan.")]
Device = Annotated[str | None, Option(help="cpu, gpu or tpu, in place of the config's.")]
Sizes = Annotated[list[str] | None, Option("--size", help="The size of a symbol, as T=128. May be repeated.")]


@dataclass(frozen=True)
class Subject:
    """A plan and the names of its inputs. An exported plan has no config, and its inputs are numbered."""

    plan: Plan
    names: Sequence[str]
    config: Config | None

    @property
    def signature(self) -> Any:
        return self.plan._engine.model.signature

    def arguments(self, arrays: Sequence[Any]) -> Any:
        return self.signature.structure.unflatten(arrays)

    def pulsed(self) -> PulsedPlan:
        if isinstance(self.plan, PulsedPlan):
            return self.plan
        if self.config is None:
            raise InputError("this plan was not exported as a stream. Export it with --pulse.")
        stream = self.config.stream or StreamSection()
        return self.plan.pulse(stream.symbol, stream.pulse, stream.capacity)

    def sizes(self, options: Sequence[str] | None) -> dict[str, int]:
        """A size for every symbol: from `--size`, else from the config, else one that the model accepts."""
        streamed = isinstance(self.plan, PulsedPlan) and self.plan._streams.example
        example = {**streamed.sizes, streamed.symbol: streamed.schedule.pulse} if streamed else {}
        given = {symbol: values[-1] for symbol, values in parse_sizes(options).items()}
        return {**self.plan._engine.model.example, **example, **self.signature.check_sizes(given)}


def open_subject(source: Path, device: str | None = None) -> Subject:
    if is_artifact(source):
        plan = Plan.load(source, device=device)
        return Subject(plan, list(map(str, range(len(plan._engine.model.signature.specs)))), None)
    if source.is_dir() and not (source / RUN_CONFIG).exists():
        raise InputError(f"{source} has neither a run's {RUN_CONFIG} nor an exported plan's plan.json.")
    config = read_config(source / RUN_CONFIG if source.is_dir() else source)
    section = config.model
    if config.train:
        if not config.train.folder.exists():
            raise InputError(
                f"{config.train.folder} does not exist yet. Run scripts/train.py {source} first."
            )
        section = section.model_copy(update={"checkpoint": str(config.train.folder), "prefix": "model"})
    model = build_model(section)
    if callable(getattr(model, "eval", None)):
        model.eval()
    options = {**config.plan.model_dump(), **({"device": device} if device else {})}
    fn = _attribute(model, section.method, "the model") if section.method else model
    return Subject(Plan(fn, *config.inputs.values(), **options), list(config.inputs), config)


def build_model(section: ModelSection) -> Any:
    """The model that a config names, with the weights of its checkpoint if it has one."""
    from jaxrt.models import from_pretrained
    from jaxrt.weights import load

    model = from_pretrained(section.pretrained) if section.pretrained else _manufacture(section)
    return load(section.checkpoint, model, prefix=section.prefix) if section.checkpoint else model


def parse_sizes(options: Sequence[str] | None) -> dict[str, Sequence[int]]:
    """Reads `T=128`, `T=32,128` and `T=1..512`."""
    sizes: dict[str, Sequence[int]] = {}
    for option in options or ():
        symbol, _, text = option.partition("=")
        try:
            low, dots, high = text.partition("..")
            sizes[symbol] = range(int(low), int(high) + 1) if dots else list(map(int, text.split(",")))
            sizes[symbol][0]
        except (ValueError, IndexError):
            raise InputError(f"cannot read --size {option}. Write it as T=128.") from None
    return sizes


def _manufacture(section: ModelSection) -> Any:
    from flax import nnx

    home, _, name = str(section.factory).rpartition(":")
    try:
        factory = _attribute(_module(home), name, home)
        arguments = {**section.arguments, **section.files}
        if "rngs" in inspect.signature(factory).parameters:
            arguments["rngs"] = nnx.Rngs(section.seed)
        return factory(**arguments)
    except Error:
        raise
    except Exception as error:
        raise InputError(f"the factory {section.factory} failed: {type(error).__name__}: {error}") from error


def _module(home: str) -> Any:
    if not home.endswith(".py"):
        return importlib.import_module(home)
    # As for a script, its neighbours can be imported.
    sys.path.append(str(Path(home).parent))
    spec: Any = importlib.util.spec_from_file_location(f"_jaxrt_{Path(home).stem}", home)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attribute(owner: Any, name: str, what: str) -> Any:
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError:
        raise InputError(f"{what} has no {name!r}. Check its spelling in the config.") from None
