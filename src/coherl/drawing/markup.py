"""HTML in which text stays text."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources

import numpy as np

from coherl.report.stats import Estimate

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Markup. Any other string is text, and is escaped on its way into the page."""


def tag(name: str, /, *content: str | Iterable[str], **attributes: str) -> Html:
    """
    >>> tag("p", "a < b", tag("b", "c"), class_='"')
    '<p class="&quot;">a &lt; b<b>c</b></p>'
    """
    parts = [part for item in content for part in ([item] if isinstance(item, str) else item)]
    inner = "".join(part if isinstance(part, Html) else html.escape(part, quote=False) for part in parts)
    named = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"' for key, text in attributes.items())
    return Html(f"<{name}{named}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def details(summary: str, content: Html, *, is_open: bool = False) -> Html:
    return tag("details", tag("summary", summary), content, **({"open": ""} if is_open else {}))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("tr", (tag("th", name) for name in header)), body), class_="scroll")


def interval(estimate: Estimate) -> Html:
    value, low, high = map(number, estimate)
    return tag("span", value, [" ", tag("small", f"({low} to {high})")] if low else [])


def number(value: float | np.ndarray) -> str:
    """
    >>> [number(value) for value in (12345.6, 0.012345, 1.0, 431.0, np.nan)]
    ['12,346', '0.0123', '1.00', '431', '']
    """
    return "" if np.isnan(value) else f"{value:,.0f}" if abs(float(value)) >= 99.95 else f"{value:#.3g}"


def head(title: str, more_style: str = "") -> Html:
    """Of a page that stands alone: it runs no script and loads nothing."""
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html((resources.files("coherl.report") / "page.css").read_text() + more_style)),
    )
