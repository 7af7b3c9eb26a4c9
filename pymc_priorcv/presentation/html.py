"""A compact view for notebooks. Every name and label is escaped."""

from collections.abc import Sequence
from html import escape

from .view import View

_CELL = 'style="text-align:left;padding:1px 8px"'


def as_html(view: View, lines: list[tuple[str, str]], notes: Sequence[str]) -> str:
    verdict = "".join(
        f"<tr><th {_CELL}>{head}</th><td {_CELL}>{escape(text)}</td></tr>" for head, text in lines if head != "Notes"
    )
    rows = view.ranked[:10]
    heads = "".join(f"<th {_CELL}>{name}</th>" for name in ("candidate", "elpd_diff", "dse", "mcse", "reliable"))
    body = ""
    for row in rows:
        numbers = (f"{x:.3f}" for x in (0.0 - view.gap[row], view.dse[row], view.mcse[row]))
        cells = (view.name(row), *numbers, "yes" if view.reliable[row] else "no")
        body += "<tr>" + "".join(f"<td {_CELL}>{escape(cell)}</td>" for cell in cells) + "</tr>"
    parts = [f"<table>{verdict}</table>", _folded("Leading candidates", f"<table><tr>{heads}</tr>{body}</table>")]
    if notes:
        parts.append(_folded(f"Notes ({len(notes)})", f"<ul>{''.join(f'<li>{escape(n)}</li>' for n in notes)}</ul>"))
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"
