"""Reports and progress as plain text."""

from __future__ import annotations

from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.render import rows

_RECENT = 4


def report_text(report: Report) -> str:
    answer = rows.answer(report)
    width = max([18, *(len(row.label) for row in answer if len(row.label) < 40)]) + 2
    lines = [report.headline, *(f"  {row.label + '  ':<{width}}{row.text}" for row in answer)]
    lines += rows.afterwards(report)
    if report.kind == "ok":
        return "\n".join(lines)
    # After an exception, its own traceback follows.
    sections = rows.stacks(report, fold=True, own=report.kind != "exception")
    sections.append(rows.Section("Last finished", list(map(str, report.recent[-_RECENT:]))))
    lines.append("")
    for title, section in sections:
        lines += [f"{title}:", *(f"  {line}" for line in section)] if section else []
    return "\n".join([*lines, rows.footer(report)])


def progress_text(progress: Progress) -> str:
    line = " | ".join([rows.progress_title(progress), *rows.progress_figures(progress)])
    return f"{line}\n{progress.notice}" if progress.notice else line
