"""Reports and progress as plain text."""

from __future__ import annotations

from colabguard.model.evidence import Progress
from colabguard.model.report import Report
from colabguard.render import live, rows
from colabguard.render.afterwards import NOTHING_YET, Since, afterwards

_RECENT = 4


def report_text(report: Report, since: Since = NOTHING_YET, *, stands_alone: bool = False) -> str:
    """Unless it `stands_alone`, an exception's own traceback follows it, and has the stack."""
    lines = [report.headline, *_table(rows.answer(report, since)), *afterwards(report, since)]
    if report.kind == "ok":
        return "\n".join(lines)
    sections = rows.stacks(report, fold=True, own=stands_alone or report.kind != "exception")
    sections.append(rows.Section("Last finished", list(map(str, report.recent[-_RECENT:]))))
    lines.append("")
    for title, section in sections:
        lines += [f"{title}:", *(f"  {line}" for line in section)] if section else []
    return "\n".join([*lines, rows.footer(report)])


def progress_text(progress: Progress) -> str:
    line = " | ".join([live.title(progress), *live.figures(progress)])
    table = _table(rows.while_running(progress.report)) if progress.report else []
    return "\n".join(filter(None, [line, progress.notice, *table]))


def _table(answer: list[rows.Row]) -> list[str]:
    width = max([18, *(len(row.label) for row in answer if len(row.label) < 40)]) + 2
    return [f"  {row.label + '  ':<{width}}{row.text}" for row in answer]
