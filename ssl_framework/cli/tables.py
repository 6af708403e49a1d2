from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> None:
    """The columns after the first `text_columns` hold numbers."""
    columns = (Column(title, justify="left" if n < text_columns else "right") for n, title in enumerate(header))
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)
