"""What a row measures, and the file in which the rows of several invocations are gathered."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

VERSION = 1

# "Level" with a peer is at most 1.05 times its figure.
LEVEL = 1 / 1.05
WARM = "warm"
"""Stands where a peer would, for the later calls of jaxrt itself."""

# Seconds, bytes, a factor, a plain number.
Unit = Literal["s", "B", "x", ""]


@dataclass(frozen=True)
class Result:
    """One of jaxrt's figures, and the same figure for each peer. Less is better."""

    work: str
    value: float
    unit: Unit = "s"
    peers: dict[str, float] = field(default_factory=dict)
    must: float | None = None  # the least `ratio` that meets the target
    goal: float | None = None  # a `ratio` to aim for
    limit: float | None = None  # the largest `value` that meets the target

    @classmethod
    def of(cls, work: str, figures: dict[str, float], *peers: str, **fields: Any) -> "Result":
        """The figure named "jaxrt" beside those of `peers`, or beside all the others."""
        names = peers or [name for name in figures if name != "jaxrt"]
        return cls(work, figures["jaxrt"], peers={name: figures[name] for name in names}, **fields)

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        """The best peer's figure over jaxrt's: above 1, jaxrt wins."""
        return self.peers[self.best_peer] / self.value

    @property
    def is_charted(self) -> bool:
        """The chart has each result with a goal, and each that is not level with its best peer."""
        return bool(self.goal or (self.peers.keys() - {WARM} and self.value and self.ratio < LEVEL))

    @property
    def met(self) -> bool | None:
        """Whether the target is met, if there is one."""
        if self.must is not None:
            return self.ratio >= self.must
        return None if self.limit is None else self.value <= self.limit


@dataclass(frozen=True)
class Outcome:
    """One run of a row. A row that stops early keeps the results that it had, and says why it stopped."""

    results: list[Result]
    seconds: float
    quick: bool = False
    skipped: str | None = None
    failed: str | None = None


@dataclass
class Record:
    """The latest outcome of each row, all from one machine."""

    machine: dict[str, str]
    rows: dict[str, Outcome] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> "Record":
        stored = json.loads(path.read_text())
        if stored.get("version") != VERSION:
            raise SystemExit(f"{path} does not hold version {VERSION} results. Name another file.")
        rows = {
            name: Outcome(**{**row, "results": [Result(**result) for result in row["results"]]})
            for name, row in stored["rows"].items()
        }
        return cls(stored["machine"], rows)
