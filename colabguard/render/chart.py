"""A curve as inline SVG. It needs no script: js/widget.js only adds the hover."""

from __future__ import annotations

import json
from html import escape

_WIDTH, _HEIGHT, _PAD = 300, 64, 4


def chart(name: str, points: list[list[float]], failed_at: int | None) -> str:
    points = [point for point in points if len(point) == 2]
    if len(points) < 2:
        return ""
    first, last = points[0][0], max(points[-1][0], failed_at or 0)
    low, high = min(value for _, value in points), max(value for _, value in points)

    def x(step: float) -> float:
        return round(_PAD + (step - first) / ((last - first) or 1) * (_WIDTH - 2 * _PAD), 1)

    def y(value: float) -> float:  # halved, as the span of two floats may overflow
        return round(
            _HEIGHT - _PAD - (value / 2 - low / 2) / ((high / 2 - low / 2) or 1) * (_HEIGHT - 2 * _PAD), 1
        )

    line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
    data = json.dumps(
        [[x(step), step, float(f"{value:.5g}")] for step, value in points], separators=(",", ":")
    )
    mark = f'<path class="cg-failed" d="M{x(last)} 0V{_HEIGHT}"/>' if failed_at else ""
    summary = escape(f"{name} {points[-1][1]:.4g} (low {low:.4g}, high {high:.4g})")
    end = '<span class="cg-mark">failing step</span>' if failed_at else ""
    return (
        f'<figure class="cg-chart" data-name="{escape(name)}" data-points="{data}">'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" role="img" aria-label="{summary}">'
        f'<polyline points="{line}"/>{mark}</svg>'
        f'<figcaption><span class="cg-reading">{summary}</span>{end}</figcaption></figure>'
    )
