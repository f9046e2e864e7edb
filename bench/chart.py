"""The cost of each kind of work as an SVG: a panel of bars for each, with whiskers for the spread."""

import statistics
from html import escape

COLUMNS = 3
PANEL_WIDTH, PANEL_HEIGHT = 320, 186
NAME_WIDTH, BAR_WIDTH, LINE = 152, 122, 18
TOP = 44
STYLE = """
text { font: 11px system-ui, sans-serif; fill: #1f2328 } .strong { font-weight: 600 } .title { font-size: 13px }
.ground { fill: #fff } .ours { fill: #0969da } .theirs { fill: #afb8c1 } line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } line { stroke: #e6edf3 }
  .ground { fill: #0d1117 } .ours { fill: #4493f8 } .theirs { fill: #57606a }
}
"""


def draw(micros: dict[str, dict[str, list[float]]]) -> str:
    """By work, then by proxy, with Wakegate first."""
    width, height = COLUMNS * PANEL_WIDTH + 16, TOP + -(-len(micros) // COLUMNS) * PANEL_HEIGHT
    caption = "Microseconds of the proxy's CPU time, so shorter is better. Medians, with the lowest and highest round"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">',
        f"<title>{caption}</title><style>{STYLE}</style>",
        f'<rect class="ground" width="{width}" height="{height}"/><text class="title" x="16" y="24">{caption}</text>',
    ]
    for index, (work, proxies) in enumerate(micros.items()):
        row, column = divmod(index, COLUMNS)
        parts.append(f'<g transform="translate({16 + column * PANEL_WIDTH} {TOP + row * PANEL_HEIGHT})">')
        parts += [f'<text class="title strong" y="12">{escape(work)}</text>', *bars(proxies), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def bars(proxies: dict[str, list[float]]) -> list[str]:
    scale = BAR_WIDTH / max(max(values) for values in proxies.values())
    parts = []
    for index, (name, values) in enumerate(proxies.items()):
        y, median = 22 + index * LINE, statistics.median(values)
        low, high = (round(NAME_WIDTH + value * scale, 1) for value in (min(values), max(values)))
        bar, text = ("theirs", "") if index else ("ours", "strong")
        parts.append(
            f'<text class="{text}" y="{y + 10}">{escape(name)}</text>'
            f'<rect class="{bar}" x="{NAME_WIDTH}" y="{y}" width="{median * scale:.1f}" height="12"/>'
            f'<line x1="{low}" x2="{high}" y1="{y + 6}" y2="{y + 6}"/>'
            f'<text class="{text}" x="{high + 4}" y="{y + 10}">{median:.{1 if median < 100 else 0}f}</text>'
        )
    return parts
