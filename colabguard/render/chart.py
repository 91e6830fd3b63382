"""A curve as inline SVG. It needs no script: js/widget.js only adds the readings."""

from __future__ import annotations

import json
from collections.abc import Callable
from html import escape

from colabguard.model.curve import Points
from colabguard.model.units import size_text

_WIDTH, _HEIGHT, _PAD = 300, 64, 4


def metric_chart(name: str, points: Points, failed_at: int | None) -> str:
    return _chart(name, points, "{:.4g}".format, "at good step {}", failed_at)


def memory_chart(name: str, points: Points) -> str:
    return _chart(name, points, lambda size: size_text(int(size)), "after {} s", None)


def _chart(
    name: str, points: Points, as_text: Callable[[float], str], place: str, failed_at: int | None
) -> str:
    """`place` says what a point's x means."""
    points = [point for point in points if len(point) == 2]
    if len(points) < 2:
        return ""
    first, last = points[0][0], max(points[-1][0], failed_at or 0)
    low, high = min(value for _, value in points), max(value for _, value in points)

    def x(step: float) -> float:
        return round(_PAD + (step - first) / ((last - first) or 1) * (_WIDTH - 2 * _PAD), 1)

    def y(value: float) -> float:  # halved, as the span of two floats may overflow
        share = (value / 2 - low / 2) / ((high / 2 - low / 2) or 1)
        return round(_HEIGHT - _PAD - share * (_HEIGHT - 2 * _PAD), 1)

    line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
    data = json.dumps([[x(step), step, as_text(value)] for step, value in points], separators=(",", ":"))
    mark = f'<path class="cg-failed" d="M{x(last)} 0V{_HEIGHT}"/>' if failed_at else ""
    summary = escape(f"{name} {as_text(points[-1][1])} (low {as_text(low)}, high {as_text(high)})")
    end = '<span class="cg-mark">failing step</span>' if failed_at else ""
    return (
        f"""<figure class="cg-chart" data-name="{escape(name)}" data-place="{place}" data-points='{data}'>"""
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" aria-label="{summary}">'
        f'<polyline points="{line}"/>{mark}</svg>'
        f'<figcaption><span class="cg-reading">{summary}</span>{end}</figcaption></figure>'
    )
