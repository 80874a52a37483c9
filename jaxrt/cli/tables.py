"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxrt.cli.inspect import plain


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: int = 0) -> None:
    """The last `numbers` columns are set right. Cells are plain text, whatever they hold."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            title, justify="right" if index >= len(header) - numbers else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)
