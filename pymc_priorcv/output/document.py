"""A document as a list of blocks of plain text, and the same as Markdown or as one page of HTML."""

import base64
import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from pymc_priorcv.core import files
from pymc_priorcv.core.grid import number_label

from .console import Report

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 56em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word; }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc; }
h1, h2, h3 { line-height: 1.25; break-after: avoid; }
table { border-collapse: collapse; margin: 1em 0; font-size: 0.92em; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 0.25em 1em 0.25em 0; border-bottom: 1px solid #ddd; }
th { border-bottom-color: #666; }
tr, figure { break-inside: avoid; }
figure { margin: 1em 0; }
figcaption { font-size: 0.92em; color: #555; }
img { max-width: 100%; }
@media print { body { font-size: 10pt; max-width: none; margin: 0; } }
"""
#: Dots per inch of the pictures, which is enough for print.
_RESOLUTION = 150
_MARKDOWN_SUFFIXES, _HTML_SUFFIXES = (".md", ".markdown", ".txt"), (".html", ".htm")


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Items:
    texts: Sequence[str]


@dataclass(frozen=True)
class Table:
    """A table of text, whose first row is the header."""

    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Figure:
    """A plot with a caption, which appears only in HTML. ``draw`` makes a new figure and returns its axes."""

    draw: Callable[[], Any]
    caption: str


#: A string is a paragraph.
Block = str | Heading | Items | Table | Figure


def escaped(text: str) -> str:
    """The text on one line, with a backslash before each character that Markdown would interpret."""
    return re.sub(r"([\\`*_\[\]<>|$#&~])", r"\\\1", " ".join(text.split()))


def as_markdown(blocks: Sequence[Block]) -> str:
    """Render the blocks as Markdown, leaving out the figures."""
    parts = []
    for block in blocks:
        match block:
            case str():
                parts.append(escaped(block))
            case Heading(text, level):
                parts.append(f"{'#' * level} {escaped(text)}")
            case Items(texts):
                parts.append("\n".join(f"- {escaped(text)}" for text in texts))
            case Table([head, *body]):
                rows = [list(map(escaped, head)), ["---"] * len(head), *(list(map(escaped, row)) for row in body)]
                parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts)


def as_html(title: str, blocks: Sequence[Block]) -> str:
    """Render the blocks as one self-contained page of HTML, with its style and pictures inside."""
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{_tag("title", title)}'
    head += f'<link rel="icon" href="data:,"><style>{_STYLE}</style>'
    body = "\n".join(map(_element, blocks))
    return f'<!DOCTYPE html>\n<html lang="en">\n<head>{head}</head>\n<body>\n{body}\n</body>\n</html>\n'


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _element(block: Block) -> str:
    """Render one block as HTML."""
    match block:
        case Heading(text, level):
            return _tag(f"h{level}", text)
        case Items(texts):
            return f"<ul>{''.join(_tag('li', text) for text in texts)}</ul>"
        case Table(rows):
            head = "".join(_tag("th", text) for text in rows[0])
            body = "".join(f"<tr>{''.join(_tag('td', text) for text in row)}</tr>" for row in rows[1:])
            return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        case Figure(draw, caption):
            picture = f'<img alt="{escape(caption)}" src="data:image/png;base64,{_picture(draw)}">'
            return f"<figure>{picture}{_tag('figcaption', caption)}</figure>"
    return _tag("p", block)


def _picture(draw: Callable[[], Any]) -> str:
    """Draw a figure and return it as a PNG in base64.

    It has matplotlib's default style, which suits a white page whatever the user's style is.
    """
    buffer = io.BytesIO()
    with plt.style.context("default"), plt.ioff():
        figure = np.ravel(draw())[0].figure
        figure.savefig(buffer, format="png", dpi=_RESOLUTION)
        plt.close(figure)
    return base64.b64encode(buffer.getvalue()).decode()


def table_of(frame: pd.DataFrame) -> Table:
    """Convert a data frame, with its index, to a table whose numbers have four significant digits."""
    flat = frame.reset_index()
    cells = flat.map(lambda x: ("" if np.isnan(x) else number_label(x, 4)) if isinstance(x, float) else str(x))
    return Table([list(map(str, flat.columns)), *cells.to_numpy().tolist()])


def report_file(path: str | os.PathLike | None) -> Path | None:
    """Return the path for a report, or None, after checking that it is writable and that its suffix is supported."""
    if path is None:
        return None
    file = files.writable(path)
    if file.suffix.lower() not in ("", *_MARKDOWN_SUFFIXES, *_HTML_SUFFIXES):
        raise ValueError(
            f"A report is written as Markdown or HTML, not as {file.suffix}. End its name in .md or .html."
        )
    return file


def publish(title: str, blocks: Sequence[Block], file: Path | None) -> str:
    """Give the report in Markdown, and write it to any file in the format of its suffix."""
    markdown = as_markdown(blocks)
    if file:
        files.write(file, (as_html(title, blocks) if file.suffix.lower() in _HTML_SUFFIXES else markdown).encode())
    return Report(markdown)
