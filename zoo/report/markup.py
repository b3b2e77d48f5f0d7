"""HTML in which a string is text unless it is marked as `Html`, so that no name from a user's data can be markup."""

import html
from collections.abc import Iterable

from zoo.runs.accuracy import interval
from zoo.util.console import printable


class Html(str):
    """Markup that this package wrote."""


def _escaped(value: object) -> str:
    return html.escape(printable(f"{value:.4g}" if isinstance(value, float) else str(value)))


def join(*children: object) -> Html:
    """Lists are flattened, and None is left out."""
    parts: list[str] = []
    for child in children:
        if isinstance(child, Html):
            parts.append(child)
        elif isinstance(child, Iterable) and not isinstance(child, str):
            parts.append(join(*child))
        elif child is not None:
            parts.append(_escaped(child))
    return Html("".join(parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`name` may carry classes, as in `div.card.wide`. An underscore in an attribute's name becomes a dash."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(filter(None, classes)) or None
    written = "".join(f' {k.replace("_", "-")}="{_escaped(v)}"' for k, v in attributes.items() if v is not None)
    return Html(f"<{name}{written}>{join(*children)}</{name}>")


def section(title: str, lead: object, *children: object) -> Html:
    return Html(tag("section", tag("h2", title), tag("p.lead", lead) if lead else None, *children) + "\n")


def figure(value: float) -> str:
    """Three digits or more, and no exponent for anything that a person would write without one."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.{4 if abs(value) >= 100 else 3}g}"


def span_of(accuracy: float, images: int, digits: int = 1) -> str:
    """The accuracy's 95% interval."""
    return " to ".join(f"{end:.{digits}%}" for end in interval(accuracy, images))


def with_interval(accuracy: float, images: int | None, digits: int = 2) -> Html:
    soft = tag("small", f" ({span_of(accuracy, images, min(digits, 1))})") if images else None
    return join(f"{accuracy:.{digits}%}", soft)


def finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100
