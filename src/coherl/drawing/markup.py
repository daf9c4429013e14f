"""HTML in which text stays text, and the shell of a page that stands alone."""

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

import numpy as np

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Markup. Any other string is text, and is escaped on its way into the page."""


def tag(name: str, /, *content: str | Iterable[str], **attributes: str) -> Html:
    """
    >>> tag("p", "a < b", tag("b", "c"), class_='"')
    '<p class="&quot;">a &lt; b<b>c</b></p>'
    """
    parts = [part for item in content for part in ([item] if isinstance(item, str) else item)]
    inner = "".join(
        part if isinstance(part, Html) else html.escape(part, quote=False) for part in parts
    )
    named = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"'
        for key, text in attributes.items()
    )
    return Html(f"<{name}{named}>" + ("" if name in ("img", "meta") else f"{inner}</{name}>"))


def details(summary: str, content: Html, *, is_open: bool = False) -> Html:
    return tag("details", tag("summary", summary), content, **({"open": ""} if is_open else {}))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag(
        "div", tag("table", tag("tr", (tag("th", name) for name in header)), body), class_="scroll"
    )


def number(value: float | np.ndarray) -> str:
    """
    >>> [number(value) for value in (12345.6, 0.012345, 1.0, 431.0, np.nan)]
    ['12,346', '0.0123', '1.00', '431', '']
    """
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(float(value)) >= 99.95 else f"{value:#.3g}"


def image(png: bytes, description: str) -> Html:
    return tag(
        "img", src="data:image/png;base64," + base64.b64encode(png).decode(), alt=description
    )


def banner(text: str) -> Html:
    return tag("p", text, class_="banner")


def page(
    title: str,
    summary: str,
    warnings: Iterable[Html],
    sections: Mapping[str, Sequence[Html]],
    footer: Iterable[Html],
) -> str:
    """A page that runs no script and loads nothing. `sections` are by heading, and empty ones are left out."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html((resources.files("coherl.drawing") / "page.css").read_text())),
    )
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p", summary)),
        warnings,
        (tag("section", tag("h2", heading), parts) for heading, parts in sections.items() if parts),
        tag("footer", footer),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
