"""A compact view for notebooks. Every name and label is escaped."""

from collections.abc import Sequence
from html import escape

from .view import View

_CELL = 'style="text-align:left;padding:1px 8px"'


def as_html(view: View, lines: list[tuple[str, str]], notes: Sequence[str]) -> str:
    rows = [
        (
            view.name(row),
            *(f"{x:.3f}" for x in (0.0 - view.gap[row], view.dse[row], view.mcse[row])),
            "yes" if view.reliable[row] else "no",
        )
        for row in view.ranked[:10]
    ]
    return page(lines, "Leading candidates", [("candidate", "elpd_diff", "dse", "mcse", "reliable"), *rows], notes)


def page(lines: list[tuple[str, str]], title: str, table: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """Headings with their text, then a folded table whose first row is its head, then the folded notes."""
    summary = "".join(
        f"<tr><th {_CELL}>{head}</th><td {_CELL}>{escape(text)}</td></tr>" for head, text in lines if head != "Notes"
    )
    body = ""
    for number, cells in enumerate(table):
        tag = "td" if number else "th"
        body += "<tr>" + "".join(f"<{tag} {_CELL}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
    parts = [f"<table>{summary}</table>", _folded(title, f"<table>{body}</table>")]
    if notes:
        parts.append(_folded(f"Notes ({len(notes)})", f"<ul>{''.join(f'<li>{escape(n)}</li>' for n in notes)}</ul>"))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"
