"""The reusable parts of `scripts/train.py`."""

from jaxrt.cli.training.data import Data, load_data, split_rows
from jaxrt.cli.training.monitor import Monitor
from jaxrt.cli.training.steps import score, train_step

__all__ = ["Data", "Monitor", "load_data", "score", "split_rows", "train_step"]
