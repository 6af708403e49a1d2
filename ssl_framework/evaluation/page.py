"""Reports: JSON, and pages that need no other file."""

import base64
import io
import json
import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ssl_framework.atomic import write_atomically

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 54rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
img { width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #eee; text-align: right; white-space: pre }
tr > :first-child { text-align: left; white-space: pre-wrap; min-width: 9rem }
td:nth-child(2):nth-last-child(2), th:nth-child(2):nth-last-child(2) { text-align: left; color: #555 }
.note { color: #555; font-size: .9rem }
.finding { background: #f1f6fa; border-left: 4px solid #0072b2; padding: .6rem 1rem }
"""


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(_without_nan(content), indent=2) + "\n")


def write_page(path: Path, title: str, body: Iterable[str]) -> None:
    head = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{text("title", title)}',
        f"<style>{_STYLE}</style></head><body>{text('h1', title)}",
    ]
    write_atomically(path, "\n".join([*head, *body, "</body></html>"]))


def text(tag: str, content: str, style: str = "") -> str:
    """The only way in which text enters the page, so all of it is escaped."""
    attribute = f' class="{style}"' if style else ""
    return f"<{tag}{attribute}>{escape(content)}</{tag}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(text("th", title) for title in header), *("".join(text("td", c) for c in row) for row in rows)]
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def image(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return (
        f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'
    )


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
