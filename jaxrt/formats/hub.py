"""Downloads from the Hugging Face hub, into its own cache."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from jaxrt.errors import CheckpointError, require
from jaxrt.formats.folders import choose_weights, shard_names
from jaxrt.formats.limits import blame
from jaxrt.formats.paths import inside
from jaxrt.formats.shards import read_index

SCHEME = "hf://"

_TIMEOUT_SECONDS = 20
_ADDRESS = re.compile(r"(?P<repository>[^/@]+(/[^/@]+)?)(@(?P<revision>[^/]+))?(/(?P<path>.+?))?/?")
_COMPANIONS = re.compile(
    r"(config|generation_config|preprocessor_config|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|chat_template\.jinja"
)


def download(address: str, *, weights: bool = True, files: Collection[str] = ()) -> Path:
    """The local folder for `hf://owner/name[@revision][/folder]`, or the local file if it names one.

    `hf://` is optional. Of a folder, only the config, the tokenizer, those of `files` that it has and
    (with `weights`) one set of weights are fetched. Without the hub, an earlier download is used.
    """
    match = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    if not match or ".." in (match["path"] or "").split("/"):
        raise CheckpointError(f"{address!r} is not a hub address. Write hf://owner/name[@revision][/file].")
    path = PurePosixPath(match["path"] or "")
    with blame(address, "download"):
        repository = _Repository(match["repository"], match["revision"])
        if str(path) in repository.names:
            repository.fetch_weights(
                path.parent, shard_names(path.name) if path.suffix == ".gguf" else [path.name]
            )
            return repository.fetch(path)
        names = [file.name for file in map(PurePosixPath, repository.names) if file.parent == path]
        chosen = choose_weights(names) if weights else []
        fetched = repository.fetch_weights(path, chosen)
        fetched += [repository.fetch(path / name) for name in names if _COMPANIONS.fullmatch(name)]
        for name in files:
            if str(path / name) in repository.names:
                repository.fetch(path / name)
        if not (chosen if weights else fetched):
            wanted = repr(str(path)) if path.name else "a checkpoint" if weights else "a config"
            raise CheckpointError(
                repository.failure or f"{wanted} is not among its files: {repository.listing}"
            )
        return fetched[0].parent


class _Repository:
    """The files of one revision, from the hub or else from the cache."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._hub = require("huggingface_hub", "hub", "Downloading from the hub")
        self._name, self._revision = name, revision
        self._cached: Path | None = None
        self.failure = ""
        try:
            with _explained():
                info = self._hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
                self.names: list[str] = [file.rfilename for file in info.siblings]
                snapshot = self._snapshot()
                self._cached = snapshot if snapshot and snapshot.name == info.sha else None
        except CheckpointError as error:
            self.failure = str(error)
            self._cached = self._snapshot()
            if self._cached is None:
                raise
            self.names = [str(p.relative_to(self._cached)) for p in self._cached.rglob("*") if p.is_file()]

    @property
    def listing(self) -> str:
        return ", ".join(self.names[:20]) + (", ..." if self.names[20:] else "")

    def fetch(self, path: PurePosixPath) -> Path:
        if str(path) not in self.names:
            raise CheckpointError(self.failure or f"its file {path} is missing")
        # The client would ask the hub about each file again, though the listing has named the commit.
        if self._cached and (self._cached / path).is_file():
            return self._cached / path
        with _explained():
            return Path(self._hub.hf_hub_download(self._name, str(path), revision=self._revision))

    def fetch_weights(self, folder: PurePosixPath, names: list[str]) -> list[Path]:
        """Fetches these files, and the shards or external data that they refer to."""
        fetched = [self.fetch(folder / name) for name in names]
        for file in fetched:
            if file.name.endswith(".index.json"):
                for shard in dict.fromkeys(read_index(file.read_bytes())["weight_map"].values()):
                    inside(file.parent, shard)
                    self.fetch(folder / shard)
            elif file.suffix == ".onnx":
                for name in self.names:
                    if name.startswith((f"{folder / file.name}_data", f"{folder / file.name}.data")):
                        self.fetch(PurePosixPath(name))
        return fetched

    def _snapshot(self) -> Path | None:
        """The cached folder of the revision. The hub's client has no call for a partial one."""
        home: Any = Path(self._hub.constants.HF_HUB_CACHE) / f"models--{self._name.replace('/', '--')}"
        reference = home / "refs" / (self._revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        return home / "snapshots" / commit if commit and (home / "snapshots" / commit).is_dir() else None


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    # The client's exceptions come from whichever HTTP library its version uses.
    try:
        yield
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        advice = (
            "Check the name; a private or gated model also needs HF_TOKEN."
            if status in (401, 403, 404) or isinstance(error, ValueError)
            else "Check the connection and the disk, or pass a local folder."
        )
        detail = str(error).strip().partition("\n")[0].rstrip(".")
        raise CheckpointError(f"{type(error).__name__}: {detail}. {advice}") from error
