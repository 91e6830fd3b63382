"""The one view, as HTML that stands alone: the widget, Colab and a saved notebook all show this."""

from __future__ import annotations

import re
from html import escape

from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.render import live, rows
from colabguard.render.afterwards import NOTHING_YET, Since, afterwards
from colabguard.render.chart import memory_chart, metric_chart


def _prose(text: str) -> str:
    return re.sub(r"`([^`]{1,200})`", r"<code>\1</code>", escape(text))


def _row(row: rows.Row) -> str:
    text = f"<code>{escape(row.text)}</code>" if row.code else _prose(row.text)
    return f"<dt>{escape(row.label)}</dt><dd>{text}</dd>"


def _frame(state: str, body: str) -> str:
    # The last two classes keep MathJax from reading `$` in the user's text.
    return f'<div class="cg cg-{state} tex2jax_ignore mathjax_ignore">{body}</div>'


def _charts(*charts: str) -> str:
    return f'<div class="cg-charts">{"".join(charts)}</div>' if any(charts) else ""


def _folded(title: str, lines: list[str], name: str = "") -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return items and f'<details class="{name}"><summary>{escape(title)}</summary><ol>{items}</ol></details>'


def report_html(report: Report, since: Since = NOTHING_YET) -> str:
    answer = "".join(map(_row, rows.answer(report, since)))
    outlook = "".join(f"<p>{_prose(line)}</p>" for line in afterwards(report, since))
    if report.kind == "ok":
        answer = answer and f"<dl>{answer}</dl>"
        return _frame("quiet", f"<p>{escape(report.headline)}</p>{answer}{outlook}")
    stacks = [_folded(title, lines) for title, lines in rows.stacks(report, fold=True)]
    if any(frame.library for frame in report.stack):
        stacks.insert(1, _folded("Stack, with library frames", rows.stack_lines(report.stack, fold=False)))
    body = [
        f'<p class="cg-title" role="alert">{escape(report.headline)}</p><dl>{answer}</dl>',
        _charts(
            *(memory_chart(name, points) for name, points in report.memory_curves.items()),
            *(metric_chart(name, points, report.good_steps + 1) for name, points in report.curves.items()),
        ),
        f'<div class="cg-afterwards">{outlook}</div>',
        *stacks,
        _folded("Last finished ops", list(map(str, report.recent)), "cg-ops"),
        _folded("Last output", report.output),
        f'<p class="cg-figures">{escape(rows.footer(report))}</p>',
    ]
    return _frame("failed", "".join(body))


def progress_html(progress: Progress) -> str:
    """The style sheet shows `cg-silent` once no update has replaced this for a while."""
    total = progress.total_steps
    body = [
        f'<p class="cg-title">{escape(live.title(progress))}</p>',
        f'<progress max="{total}" value="{progress.good_steps}" aria-label="Steps"></progress>'
        if total
        else "",
        f'<p class="cg-figures">{escape(" · ".join(live.figures(progress)))}</p>',
        f'<p class="cg-notice" role="status">{_prose(progress.notice)}</p>' if progress.notice else "",
        f"<dl>{''.join(map(_row, rows.while_running(progress.report)))}</dl>" if progress.report else "",
    ]
    silence = f'<p class="cg-silent">{_prose(live.SILENCE)}</p>'
    news = f'<div class="cg-news"><div>{"".join(body)}</div>{silence}</div>'
    charts = _charts(*(metric_chart(name, points, None) for name, points in progress.curves.items()))
    state = "stalled" if progress.notice else "running"
    return _frame(f"{state} cg-live{' cg-asking' * progress.awaits_input}", news + charts)
