"""A report as Markdown, to paste into a forum. The user's text stays inside code fences."""

from __future__ import annotations

import re

from colabguard.model.report import Report
from colabguard.render import rows


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def report_markdown(report: Report, error: str = "", script: str = "", verdicts: str = "") -> str:
    summary = [report.headline, *(f"{row.label or '':<18}  {row.text}" for row in rows.answer(report))]
    sections = [
        ("What happened", fenced("\n".join(summary))),
        ("Exception", error and fenced(error)),
        ("To reproduce", script and f"{fenced(script, 'python')}\n\n{fenced(verdicts)}"),
        (
            "Stacks",
            "\n\n".join(
                fenced("\n  ".join([title, *lines])) for title, lines in rows.stacks(report, fold=False)
            ),
        ),
        ("Last finished ops", report.recent and fenced("\n".join(map(str, report.recent[-12:])))),
        ("Versions", fenced(rows.versions(report))),
    ]
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections if body) + "\n"
