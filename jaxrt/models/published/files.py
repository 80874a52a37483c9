"""Finds a published model's files, on disk or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from jaxrt.errors import CheckpointError
from jaxrt.formats import Checkpoint, download, open_checkpoint
from jaxrt.formats.hub import SCHEME
from jaxrt.formats.limits import blame, check_header
from jaxrt.formats.paths import inside


class ModelFiles:
    """A model folder or a weights file. From the hub, weights are fetched only when they are opened.

    A name that is not on the disk is taken for a hub id, unless it is written like a path.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self.path = Path(os.path.expanduser(self.name))
        self._remote = self.name.startswith(SCHEME) or not self.path.exists()
        if not self._remote:
            return
        is_file = self.name.endswith(".gguf") and self.name.count("/") < 2
        if not isinstance(source, str) or not source or source[0] in "./~" or is_file:
            raise CheckpointError(f"{self.name}: there is no such file or folder.")
        try:
            self.path = download(self.name, weights=False)
        except CheckpointError:
            # A repository of GGUF files has no config. Any other failure comes up again here.
            self._fetch_weights()

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @property
    def has_config(self) -> bool:
        """Whether a `config.json` describes the model. A GGUF file always describes itself."""
        if self.path.is_file():
            with self.open() as checkpoint:
                if checkpoint.format == "gguf":
                    return False
        return (self.folder / "config.json").exists()

    def open(self) -> Checkpoint:
        if self._remote:
            self._fetch_weights()
        return open_checkpoint(self.path)

    def open_gguf(self) -> Checkpoint:
        """The weights of a model that has no `config.json`."""
        checkpoint = self.open()
        if checkpoint.format != "gguf":
            checkpoint.close()
            raise CheckpointError(
                f"{self.name} has no config.json to say what model it is, and is not GGUF. "
                "Put its config beside it, or build the model and fill it with jaxrt.load."
            )
        return checkpoint

    def text(self, name: str) -> str | None:
        """A file beside the weights, or `None` if there is none."""
        if not (self.folder / name).exists():
            return None
        with blame(self.folder / name):
            path: Path = inside(self.folder, name)
            check_header(path.stat().st_size)
            return path.read_text(encoding="utf-8-sig")

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file beside the weights; empty if there is no such file."""
        text = self.text(name)
        try:
            value = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.folder / name} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise CheckpointError(f"{self.folder / name} must hold a JSON object.")
        return value

    def _fetch_weights(self) -> None:
        try:
            self.path, self._remote = download(self.name), False
        except CheckpointError as error:
            local = "" if self.name.startswith(SCHEME) else " No file or folder here has that name either."
            raise CheckpointError(f"{error}{local}") from error
