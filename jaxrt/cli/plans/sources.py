"""Tells what a command's first argument is, and gives a model that is named directly a config."""

import os
from pathlib import Path
from typing import Any

from jaxrt.cli.build import RUN_CONFIG
from jaxrt.cli.config import Config, ModelSection
from jaxrt.cli.io.bundles import is_bundle
from jaxrt.errors import CheckpointError, InputError
from jaxrt.formats.io.detect import HEAD_BYTES, detect
from jaxrt.formats.saved.artifact import is_artifact
from jaxrt.formats.sources.hub import SCHEME
from jaxrt.formats.sources.sidecars import ADAPTER_CONFIG

_SUFFIXES = {".onnx": "onnx", ".gguf": "pretrained", ".yaml": None, ".yml": None}
# YAML can start as JSON does, and text that is not ASCII as msgpack does.
_FORMATS = {"onnx": "onnx", "index": None, "msgpack": None}


def direct_config(source: str) -> Config | None:
    """The config of an ONNX file or a published model. Configs, runs, exports and bundles give `None`."""
    if (key := _model_key(source)) is None:
        return None
    # A link is not followed, since in the hub's cache a file's companions lie beside the link.
    where: dict[str, Any] = {key: os.path.abspath(source) if os.path.exists(source) else source}
    return Config(model=ModelSection.model_construct(**where))


def config_path(source: str) -> Path:
    return Path(source) / RUN_CONFIG if os.path.isdir(source) else Path(source)


def check_sizes_apply(source: str, sizes: object) -> None:
    """For inputs that are not seeded. `--size` then stands for `plan.sizes`, where there is no config."""
    if sizes and not _model_key(source):
        raise InputError(
            "--size is for seeded inputs, such as those of --sample. Those in a file have their own sizes."
        )


def _model_key(source: str) -> str | None:
    """The key under a config's `model:` that would name `source`."""
    path = Path(source)
    if source.startswith(SCHEME):
        return "onnx" if path.suffix.lower() == ".onnx" else "pretrained"
    if is_artifact(source):
        return None
    if path.is_dir():
        return _folder_key(path)
    if not path.exists():
        return _absent_key(source)
    if is_bundle(path) or not path.is_file():  # A pipe can be read only once.
        return None
    if path.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[path.suffix.lower()]
    try:
        with path.open("rb") as file:
            return _FORMATS.get(detect(file.read(HEAD_BYTES)), "pretrained")
    except CheckpointError:
        return None


def _folder_key(folder: Path) -> str | None:
    if (folder / RUN_CONFIG).exists():
        return None
    names = sorted(os.listdir(folder))
    if any(name in ("config.json", ADAPTER_CONFIG) or name.lower().endswith(".gguf") for name in names):
        return "pretrained"
    graphs = [folder / name for name in names if name.lower().endswith(".onnx")]
    raise InputError(
        f"{folder} has neither a run's {RUN_CONFIG}, an exported plan's plan.json nor a model's config.json."
        + (f" For an ONNX file, name the file, as in {graphs[0]}." if graphs else "")
    )


def _absent_key(source: str) -> str | None:
    """A name is looked up on the hub only if it cannot be a mistyped path."""
    path = Path(source)
    if path.suffix.lower() in (".yaml", ".yml"):
        return None
    is_file = path.suffix.lower() in (".onnx", ".gguf", ".jaxrt")
    if is_file or source.startswith((".", "~", "/")) or len(path.parts) != 2 or path.parent.is_dir():
        raise InputError(
            f"{source}: there is no such file or folder. "
            f"For a model on the hub, write {SCHEME}owner/name or {SCHEME}owner/name/file."
        )
    return "pretrained"
