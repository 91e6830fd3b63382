"""The one view, as HTML that stands alone: the widget, Colab and a saved notebook all show this."""

from __future__ import annotations

import re
from html import escape

from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.render import rows
from colabguard.render.chart import chart


def _prose(text: str) -> str:
    return re.sub(r"`([^`]{1,200})`", r"<code>\1</code>", escape(text))


def _row(row: rows.Row) -> str:
    text = f"<code>{escape(row.text)}</code>" if row.code else _prose(row.text)
    return f"<dt>{escape(row.label)}</dt><dd>{text}</dd>"


def _frame(state: str, body: str, key: str = "") -> str:
    # The last two classes keep MathJax from reading `$` in the user's text.
    return f'<div class="cg cg-{state} tex2jax_ignore mathjax_ignore" data-key="{escape(key)}">{body}</div>'


def _charts(curves: dict[str, list[list[float]]], failed_at: int | None = None) -> str:
    charts = "".join(chart(name, points, failed_at) for name, points in curves.items())
    return charts and f'<div class="cg-charts">{charts}</div>'


def _folded(title: str, lines: list[str], name: str = "") -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return items and f'<details class="{name}"><summary>{escape(title)}</summary><ol>{items}</ol></details>'


def report_html(report: Report, key: str = "") -> str:
    answer = "".join(map(_row, rows.answer(report)))
    afterwards = "".join(f"<p>{_prose(line)}</p>" for line in rows.afterwards(report))
    if report.kind == "ok":
        answer = answer and f"<dl>{answer}</dl>"
        return _frame("quiet", f"<p>{escape(report.headline)}</p>{answer}{afterwards}")
    stacks = [_folded(title, lines) for title, lines in rows.stacks(report, fold=True)]
    if any(frame.library for frame in report.stack):
        stacks.insert(1, _folded("Stack, with library frames", rows.stack_lines(report.stack, fold=False)))
    body = [
        f'<p class="cg-title" role="alert">{escape(report.headline)}</p><dl>{answer}</dl>',
        _charts(report.curves, report.good_steps + 1),
        afterwards,
        *stacks,
        _folded("Last finished ops", list(map(str, report.recent)), "cg-ops"),
        _folded("Last output", report.output),
        f'<p class="cg-figures">{escape(rows.footer(report))}</p>',
    ]
    return _frame("failed", "".join(body), key)


def progress_html(progress: Progress) -> str:
    body = [
        f'<p class="cg-title">{escape(rows.progress_title(progress))}</p>',
        f'<p class="cg-figures">{escape(" · ".join(rows.progress_figures(progress)))}</p>',
        f'<p class="cg-notice" role="status">{escape(progress.notice)}</p>' if progress.notice else "",
        _charts(progress.curves),
    ]
    return _frame("stalled" if progress.notice else "running", "".join(body))
