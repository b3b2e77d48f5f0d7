"""How each class fares: the confusion matrix or, where that would be too large to read, its worst parts."""

from collections.abc import Iterable, Sequence

from zoo.report.markup import Html, join, section, tag, with_interval
from zoo.runs.accuracy import lowest_recall
from zoo.runs.summary import Summary

_MOST_IN_MATRIX = 30  # So few have no more kinds of mistake than a summary holds.
_MOST_ROWS = 20


def _recall(summary: Summary, name: str) -> Html:
    return with_interval(summary["recall"][name], summary["class_images"][name], digits=0)


def _cell(label: str, answer: str, count: int, images: int) -> Html:
    if not count:
        return tag("td")
    shade = f"--share:{10 + 55 * count / max(images, count):.0f}%"
    return tag("td.hit" if label == answer else "td.miss", f"{count:,}", style=shade, title=f"{label} as {answer}")


def _matrix(summary: Summary) -> Html:
    names = [str(name) for name in summary["classes"]]
    counts = {(label, answer): count for label, answer, count in summary["confusions"]}
    heads = (tag("th.answer", tag("span", name), scope="col") for name in names)
    lines = [tag("tr", tag("th", "Class"), heads, tag("th", "Images"), tag("th", "Recall"))]
    for label, images in summary["class_images"].items():
        counts[label, label] = round(summary["recall"][label] * images)
        cells = (_cell(label, answer, counts.get((label, answer), 0), images) for answer in names)
        ends = tag("td", f"{images:,}"), tag("td", _recall(summary, label))
        lines.append(tag("tr", tag("th", label, scope="row"), cells, ends))
    return tag("div.card.scrolls", tag("table.matrix", lines), tabindex=0)


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    lines = [tag("tr", (tag("th", head) for head in heads))]
    lines += [tag("tr", (tag("td", cell) for cell in row)) for row in rows]
    return tag("figure.card.scrolls", tag("figcaption", title), tag("table.rows", lines), tabindex=0)


def confusion(summary: Summary) -> Html | None:
    if summary.get("recall") is None:  # A run of release 0.1.0.
        return None
    recall = "Recall is the share of a class's images that the model gets right, with its 95% interval."
    if len(summary["classes"]) <= _MOST_IN_MATRIX:
        lead = (
            f"The {summary['eval_split']} images, with a row for each true class and a column for each answer. "
            "The diagonal is right; a stronger shade is more of its row. "
        )
        return section("Confusion matrix", join(lead, recall), _matrix(summary))
    images = summary["class_images"]
    worst = [(name, f"{images[name]:,}", _recall(summary, name)) for name in lowest_recall(summary, _MOST_ROWS)]
    mistakes = [(label, answer, f"{count:,}") for label, answer, count in summary["confusions"][:_MOST_ROWS]]
    tables = [
        _table("Lowest recall", ("Class", "Images", "Recall"), worst),
        _table("Commonest confusions", ("Class", "Answer", "Images"), mistakes) if mistakes else None,
    ]
    lead = (
        f"{len(summary['classes']):,} classes are too many for a confusion matrix; summary.json has each one's recall. "
    )
    return section("The hardest classes", join(lead, recall), tag("div.charts", tables))
