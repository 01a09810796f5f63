"""One HTML file that needs nothing else. Only `Html` is markup; any other text is escaped."""

import html
from collections.abc import Iterable, Sequence

from scarabs.core.console import printable
from scarabs.training.run_folder import REPORT_SIGNATURE

_STYLE = """
body {font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1120px; margin: 2em auto; padding: 0 1em}
h1 {margin-bottom: 0} h2 {margin-top: 1.6em; border-bottom: 1px solid #d8dee6} p {color: #4a5666}
.row {display: flex; flex-wrap: wrap; gap: 8px 16px; align-items: flex-start} svg {max-width: 100%; height: auto}
figure {margin: 0} .table {overflow-x: auto} table {border-collapse: collapse; font-variant-numeric: tabular-nums}
th, td {padding: 3px 18px 3px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #edf0f4}
td {white-space: pre-wrap; overflow-wrap: break-word; max-width: 36em} .warning {color: #8a4b00}
pre {white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px} details {margin-top: 2em}
.bar {display: inline-block; height: 0.7em; margin-right: 0.5em; background: #2a6fbb}
"""


class Html(str):
    """Markup that is ready."""


def escaped(*parts: object) -> str:
    return "".join(part if isinstance(part, Html) else html.escape(printable(str(part))) for part in parts)


def tag(name: str, *content: object, kind: str = "") -> Html:
    return Html(f"<{name}{f' class={kind}' if kind else ''}>{escaped(*content)}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *lines), kind="table")


def bar(share: float, text: str) -> Html:
    return Html(f'<span class=bar style="width: {max(share, 0) * 120:.0f}px"></span>{escaped(text)}')


def section(title: str, *content: object) -> Html:
    return tag("section", tag("h2", title), *content)


def page(title: str, *content: object) -> bytes:
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    head = (
        f'<meta charset="utf-8">{REPORT_SIGNATURE}<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width">{tag("title", title)}<style>{_STYLE}</style>'
    )
    body = tag("body", tag("h1", title), *content)
    return f'<!DOCTYPE html><html lang="en"><head>{head}</head>{body}</html>'.encode(errors="replace")
