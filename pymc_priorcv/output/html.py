"""A compact view for notebooks. Every name and label is escaped."""

from collections.abc import Sequence
from html import escape

_CELL_STYLE = 'style="text-align:left;padding:1px 8px"'


def page(lines: list[tuple[str, str]], title: str, table: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """Return a result's HTML: its summary lines, a collapsed table whose first row is the header, and any notes."""
    summary = [[_cell("th", heading), _cell("td", text)] for heading, text in lines if heading != "Notes"]
    head = [_cell("th", text) for text in table[0]]
    body = [[_cell("td", text) for text in row] for row in table[1:]]
    content = _table(summary) + _folded(title, _table([head, *body]))
    if notes:
        items = "".join(f"<li>{escape(note)}</li>" for note in notes)
        content += _folded(f"Notes ({len(notes)})", f"<ul>{items}</ul>")
    # These classes keep MathJax from reading a dollar sign in a name as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _cell(tag: str, text: str) -> str:
    return f"<{tag} {_CELL_STYLE}>{escape(text)}</{tag}>"


def _table(rows: Sequence[Sequence[str]]) -> str:
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f"<table>{body}</table>"


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"
