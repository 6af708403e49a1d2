"""The parts of every report: text tables, and HTML pages that need no other file."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from rich import box
from rich.console import Console
from rich.table import Table

from ssl_framework.storage.user_files import save_text

BLUE = "#0072b2"
_STYLE = Path(__file__).with_name("page.css").read_text()


def write_page(path: Path, title: str, body: Iterable[str]) -> None:
    head = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{text("title", title)}',
        f"<style>{_STYLE}</style></head><body class=ssl>{text('h1', title)}",
    ]
    save_text(path, "\n".join([*head, *body, "</body></html>"]))


def fragment(body: Iterable[str]) -> str:
    """HTML for a notebook's cell. The two `_ignore` classes stop Jupyter from rendering $...$ as mathematics."""
    return f'<style>{_STYLE}</style><div class="ssl tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


def text(tag: str, content: str, style: str = "") -> str:
    """An element with escaped text. All text enters a page through this function."""
    attribute = f' class="{style}"' if style else ""
    return f"<{tag}{attribute}>{escape(content)}</{tag}>"


def findings(texts: Iterable[str]) -> Iterable[str]:
    return (text("p", each, "finding") for each in texts)


def note(content: str) -> str:
    return text("p", content, "note")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(text("th", title) for title in header), *("".join(text("td", c) for c in row) for row in rows)]
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def folded(title: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}>{text('summary', title)}{content}</details>"


def gallery(pictures: Iterable[tuple[Image.Image | None, Sequence[str]]]) -> str:
    """Small pictures side by side, each above the lines of its caption."""
    figures = (
        f"<figure>{image(picture, lines[0]) if picture else ''}{''.join(text('div', line) for line in lines)}</figure>"
        for picture, lines in pictures
    )
    return f'<div class="gallery">{"".join(figures)}</div>'


def image(figure: Figure | Image.Image | Path, description: str) -> str:
    """A figure as SVG, a photo as JPEG, or a PNG file, inside the page itself."""
    if isinstance(figure, Path):
        kind, content = "png", figure.read_bytes()
    elif isinstance(figure, Image.Image):
        figure.save(jpeg := io.BytesIO(), "jpeg", quality=85)
        kind, content = "jpeg", jpeg.getvalue()
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # class names come in any script
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        kind, content = "svg+xml", svg.getvalue()
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def with_interval(share: float, interval: Sequence[float]) -> str:
    return f"{share:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def paragraphs(texts: Iterable[str]) -> str:
    """Paragraphs for the terminal."""
    return "\n\n".join(textwrap.fill(each, 80, break_on_hyphens=False, break_long_words=False) for each in texts)


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """A table for the terminal. The columns after the first `text_columns` hold numbers."""
    table = Table(box=box.SIMPLE_HEAD)
    for n, title in enumerate(header):  # cut short, the paths of two runs would look the same
        table.add_column(title, justify="left" if n < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return captured.get().removesuffix("\n")
