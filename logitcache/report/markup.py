"""HTML and SVG from plain values. Every string is escaped unless it is `Html` already."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

COLOURS = ("#2563eb", "#d97706", "#059669")
STYLE = """
body{font:15px/1.45 system-ui,sans-serif;color:#1f2937;max-width:1120px;margin:1.5rem auto;padding:0 1rem}
h1{margin-bottom:0}h3{margin:.9rem 0 .3rem;font-size:1rem}small{font-weight:400;color:#4b5563}
h2{margin:1.6rem 0 .3rem;font-size:1.15rem}p{margin:.2rem 0 .6rem;color:#4b5563}
.row{display:flex;flex-wrap:wrap;gap:.9rem;align-items:flex-start}.wide{column-gap:3rem}
figure{margin:0;width:126px;font-size:12px}figure img{width:126px;border-radius:4px;display:block}
figure audio{width:126px;height:24px;display:block}
figcaption div{white-space:nowrap;overflow:hidden;text-overflow:ellipsis}
table{border-collapse:collapse;font-size:13px}
td,th{padding:2px 12px 2px 0;text-align:left;border-bottom:1px solid #e5e7eb}
td{max-width:16rem;overflow-wrap:anywhere}svg{font-size:11px;fill:#4b5563}
"""
_WIDTH, _HEIGHT, _LEFT, _TOP = 290, 110, 44, 26


class Html(str):
    """Markup, as opposed to text."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{pairs}>" if name in ("img", "meta") else f"<{name}{pairs}>{inner}</{name}>")


def document(title: str, *body: Html, style: str = "") -> bytes:
    policy = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
    head = [tag("meta", charset="utf-8"), tag("meta", http_equiv="Content-Security-Policy", content=policy)]
    head.append(tag("meta", name="viewport", content="width=device-width"))
    head += [tag("title", title), tag("style", Html(STYLE + style))]
    page = tag("html", tag("head", *head), tag("body", *body), lang="en")
    return f"<!doctype html>{page}".encode(errors="backslashreplace")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Html:
    cells = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", title) for title in header)), *cells)


def figure(pixels: np.ndarray, *lines: Any) -> Html:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=88)
    image = tag("img", src=f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}", alt="")
    return tag(
        "figure",
        image,
        tag("figcaption", *(line if isinstance(line, Html) else tag("div", line, title=line) for line in lines)),
    )


def _chart(title: str, marks: list[Html], xs: tuple[str, str], ys: tuple[str, str], **attributes: Any) -> Html:
    bottom = _TOP + _HEIGHT
    frame = [
        tag("text", title, x=_LEFT, y=14, font_weight="600", font_size=13),
        tag("path", d=f"M{_LEFT} {_TOP}V{bottom}h{_WIDTH}", fill="none", stroke="#9ca3af"),
        tag("text", xs[0], x=_LEFT, y=bottom + 14),
        tag("text", xs[1], x=_LEFT + _WIDTH, y=bottom + 14, text_anchor="end"),
        *(tag("text", label, x=_LEFT - 4, y=y, text_anchor="end") for label, y in zip(ys, (bottom, _TOP + 8))),
    ]
    return tag("svg", *marks, *frame, width=_LEFT + _WIDTH + 8, height=bottom + 34, role="img", **attributes)


def histogram(title: str, counts: np.ndarray) -> Html:
    """Of values from 0 to 1."""
    step, heights = _WIDTH / len(counts), (counts / max(counts.max(), 1) * _HEIGHT).round(1)
    bars = [
        tag("rect", x=_LEFT + n * step, y=_TOP + _HEIGHT - h, width=step - 1, height=h, fill=COLOURS[0])
        for n, h in enumerate(heights)
    ]
    return _chart(title, bars, ("0", "1"), ("0", f"{counts.max() / max(counts.sum(), 1):.0%}"))


def labelled(title: str, points: Sequence[tuple[float, float, str]], unit: str) -> Html:
    """A picture that stands alone, of named points on a line."""
    xs, ys, names = (np.array(values) for values in zip(*sorted(points)))
    low, high = np.floor(ys.min() - 1 - np.ptp(ys) / 4), np.ceil(ys.max() + 0.5)
    placed = list(zip(_LEFT + xs / xs.max() * _WIDTH, _TOP + (high - ys) / (high - low) * _HEIGHT))
    marks = [tag("rect", width="100%", height="100%", fill="white")]
    marks.append(tag("path", d="M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in placed), fill="none", stroke=COLOURS[0]))
    for (x, y), value, name in zip(placed, ys, names):
        marks.append(tag("circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r=3, fill=COLOURS[0]))
        anchor = "end" if x > _LEFT + 0.8 * _WIDTH else "start"
        marks.append(
            tag("text", f"{name}: {value:.1f}", x=f"{x:.1f}", y=f"{y + 13:.1f}", text_anchor=anchor, font_size=9)
        )
    style = {"xmlns": "http://www.w3.org/2000/svg", "font_family": "sans-serif", "font_size": 11}
    return _chart(title, marks, ("0", f"{xs.max():,.1f} {unit}"), (f"{low:.0f}", f"{high:.0f}"), **style)


def band(title: str, points: Sequence[tuple[float, float, float, float]], right_end: str) -> Html:
    """A line within its interval. The points are (x, y, low, high) in percent, from left to right."""
    xs, ys, lows, highs = np.array(points).T
    floor = lows.min() // 10 * 10

    def through(x: np.ndarray, y: np.ndarray) -> str:
        placed = zip(_LEFT + x / 100 * _WIDTH, _TOP + (100 - y) / (100 - floor) * _HEIGHT)
        return "L".join(f"{a:.1f} {b:.1f}" for a, b in placed)

    outline = f"M{through(xs, lows)}L{through(xs[::-1], highs[::-1])}Z"
    line = {"stroke": COLOURS[0], "stroke_width": 2, "stroke_linecap": "round"}
    marks = [
        tag("path", d=outline, fill=COLOURS[0], opacity=0.15, **line),
        tag("path", d=f"M{through(xs, ys)}h0", fill="none", **line),
    ]
    box = f"0 0 {_LEFT + _WIDTH + 8} {_TOP + _HEIGHT + 34}"
    return _chart(title, marks, ("none", right_end), (f"{floor:.0f}", "100"), viewBox=box)


def curves(title: str, series: dict[str, list[tuple[float, float]]]) -> Html:
    """Each series is (epoch, value) pairs."""
    series = {name: points for name, points in series.items() if points}
    if not series:
        return Html()
    xs, ys = np.concatenate(list(series.values())).T
    marks = []
    for number, (name, points) in enumerate(series.items()):
        x, y = np.array(points[:: max(1, len(points) // 300)]).T
        placed = zip(_LEFT + x / xs.max() * _WIDTH, _TOP + (ys.max() - y) / (np.ptp(ys) or 1) * _HEIGHT)
        path = "M" + "L".join(f"{a:.1f} {b:.1f}" for a, b in placed) + "h0"
        width = 1.6 if len(points) > 1 else 6
        marks.append(
            tag("path", d=path, fill="none", stroke=COLOURS[number], stroke_width=width, stroke_linecap="round")
        )
        marks.append(tag("text", name, x=_LEFT + 100 * number, y=_TOP + _HEIGHT + 29, fill=COLOURS[number]))
    return _chart(title, marks, ("0", f"epoch {xs.max():.0f}"), (f"{ys.min():.3g}", f"{ys.max():.3g}"))
