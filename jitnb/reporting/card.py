"""Renders a report's tables as the HTML card.

It has no script, so it reads the same in a reopened notebook. Its tags carry the meaning, since GitHub strips styles.
"""

from __future__ import annotations

import functools
import keyword
import re
from html import escape
from importlib import resources
from typing import Any

from jitnb.reporting.findings import FINDINGS_SHOWN, Finding, editor_marks, findings, rows_of, summary
from jitnb.reporting.schema import Facts, Row
from jitnb.reporting.text import NOTHING_COMPILED, overview
from jitnb.reporting.views import VIEWS, Cell, View
from jitnb.reporting.wording import count, shorten, within

# With the editor's marks, a card takes under 50 kB of the notebook file.
_HTML_BYTES, _TEXT_BYTES = 33_000, 5_000
_ROW_LIMITS = (80, 40, 20, 10, 5, 2, 0)
_CELL_WIDTH = 300
_LONGEST_UNWRAPPED = 70
_PYTHON_TOKEN = re.compile(r"""(?P<comment>#.*)|"[^"]*"|'[^']*'|\w+|[^#"'\w]+|.""")


def bundle(facts: Facts, footnote: str = "") -> tuple[dict[str, str], dict[str, Any]]:
    """The data and the metadata of a card's display."""
    lines = overview(facts).split("\n") if facts["functions"] or not footnote else []
    shown = within(lines, _TEXT_BYTES)
    if len(shown) < len(lines):
        shown.append(f"{count(len(lines) - len(shown), 'more line')} in print(jitnb.report())")
    text = "\n".join([*shown, footnote]).rstrip()
    return {"text/plain": text, "text/html": card(facts, footnote)}, editor_marks(facts)


def card(facts: Facts, footnote: str = "") -> str:
    """Shows as many rows of each view as fit, and says how many are left out."""
    parts = [
        (function, findings(facts, function), [make(facts, function) for make in VIEWS])
        for function in facts["functions"]
    ]
    for limit in _ROW_LIMITS:
        blocks = [_function(facts, function, found, views, limit) for function, found, views in parts]
        blocks = within(blocks, _HTML_BYTES - len(_style()))
        if len(blocks) == len(parts):
            break
    if len(blocks) < len(parts):
        blocks.append(_left_out(len(parts) - len(blocks), "more function"))
    if footnote:
        blocks.append(f'<p class="jitnb-dim" role="status">{_text(footnote)}</p>')
    return _frame("".join(blocks) or f'<p class="jitnb-dim">{NOTHING_COMPILED}</p>')


def notice(lines: list[tuple[str, Finding]]) -> str:
    """Findings on their own, each after the name of its function."""

    def line(name: str, finding: Finding) -> str:
        label = f'<b class="jitnb-name">{_text(name)}</b> ' if name else ""
        subject = f'<code class="jitnb-subject">{_text(finding.subject)}</code> ' if finding.subject else ""
        return f"<p>{label}{subject}{_message(finding)}</p>"

    return _frame("".join(line(name, finding) for name, finding in lines))


def _frame(body: str) -> str:
    # The two classes after ours keep MathJax from reading a `$` in the user's text as mathematics.
    return f'{_style()}<div class="jitnb-card tex2jax_ignore mathjax_ignore">{body}</div>'


@functools.cache
def _style() -> str:
    css = (resources.files("jitnb.reporting") / "card.css").read_text(encoding="utf-8")
    return "<style>" + re.sub(r"/\*.*?\*/|\n\s*", "", css) + "</style>"


def _text(text: str) -> str:
    return escape(shorten(text, _CELL_WIDTH), quote=False)


def _function(facts: Facts, function: Row, found: list[Finding], views: list[View], limit: int) -> str:
    culprits = dict.fromkeys(row["culprit"] for row in rows_of(facts, "fallbacks", function) if row["culprit"])
    headline = f'<b class="jitnb-name">{_text(function["name"])}</b> '
    headline += f'<span class="jitnb-dim">{" &middot; ".join(map(_summary_part, summary(function)))}</span>'
    if culprits:
        headline += f' <b class="jitnb-badge jitnb-fallback">over budget: {_text(", ".join(culprits))}</b>'
    folded = "".join(_view(view, limit) for view in views if limit and (view.rows or view.note))
    body = f'<details><summary>{headline}</summary><div class="jitnb-views">{folded}</div></details>'
    return f'<div class="jitnb-function">{body if folded else f"<p>{headline}</p>"}{_findings(found, limit)}</div>'


def _summary_part(part: str) -> str:
    for kind in ("break", "recompile", "fallback"):
        if kind in part and not part.startswith("0 "):
            return f'<b class="jitnb-{kind}">{part}</b>'
    return part


def _findings(found: list[Finding], limit: int) -> str:
    shown = found[: min(limit, FINDINGS_SHOWN)]
    rows = "".join(
        f'<tr><td class="jitnb-dim"><code>{_text(finding.where)}</code></td>'
        + (
            f'<td><code class="jitnb-subject">{_text(finding.subject)}</code></td><td>'
            if finding.subject
            else '<td colspan="2">'
        )
        + f"{_message(finding)}</td></tr>"
        for finding in shown
    )
    table = f'<div class="jitnb-scroll"><table>{rows}</table></div>' if rows else ""
    return table + _left_out(len(found) - len(shown), "more finding")


def _message(finding: Finding) -> str:
    """The message, with its leading label ("break:", "recompiled.") in the colour of its kind."""
    label = re.match(r".{1,30}?[:.](?= |$)", finding.message)
    if label is None or finding.kind == "note":
        return _text(finding.message)
    kind = "break" if label[0].startswith(("slower", "no faster", "not timed")) else finding.kind
    return f'<b class="jitnb-{kind}">{_text(label[0])}</b>{_text(finding.message[label.end() :])}'


def _view(view: View, limit: int) -> str:
    view = view.without_empty_columns()
    kinds = list(view.columns.values())
    head = "".join(
        f'<th class="jitnb-number">{name}</th>' if kind in ("number", "share") else f"<th>{name}</th>"
        for name, kind in view.columns.items()
    )
    rows = "".join(f"<tr>{''.join(map(_cell, row, kinds))}</tr>" for row in view.rows[:limit])
    body = f'<div class="jitnb-scroll"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>'
    body = (body if rows else "") + _left_out(len(view.rows) - limit, "more row")
    body += f'<p class="jitnb-dim">{_text(view.note)}</p>' if view.note else ""
    return f'<details><summary>{view.title} <span class="jitnb-dim">({len(view.rows)})</span></summary>{body}</details>'


def _left_out(number: int, noun: str) -> str:
    return f'<p class="jitnb-dim">{count(number, noun)} in <code>%jitnb dashboard</code></p>' if number > 0 else ""


def _cell(cell: Cell, kind: str) -> str:
    if not isinstance(cell, str):
        return f'<td class="jitnb-share" style="--jitnb-share:{cell:.0%}">{cell:.0%}</td>'
    if kind == "share":
        return '<td class="jitnb-share"></td>'
    if kind == "source":
        return f"<td><code>{_highlighted(shorten(cell, _CELL_WIDTH))}</code></td>"
    if kind == "code" and cell:
        return f"<td><code>{_text(cell)}</code></td>"
    if len(cell) > _LONGEST_UNWRAPPED:
        return f'<td class="jitnb-prose">{_text(cell)}</td>'
    return f'<td class="jitnb-number">{_text(cell)}</td>' if kind == "number" else f"<td>{_text(cell)}</td>"


def _highlighted(line: str) -> str:
    def token(match: re.Match[str]) -> str:
        text = escape(match[0], quote=False)
        return f"<i>{text}</i>" if match["comment"] else f"<b>{text}</b>" if keyword.iskeyword(match[0]) else text

    # Without styles, plain spaces would collapse and the nesting be lost.
    code = line.lstrip()
    return "\N{NO-BREAK SPACE}" * (len(line) - len(code)) + _PYTHON_TOKEN.sub(token, code)
