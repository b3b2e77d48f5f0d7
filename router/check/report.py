"""The results of the check, as a table for a bug report and as JSON."""

import json
from dataclasses import dataclass, field

OUTCOMES = PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


@dataclass
class Report:
    """The job's description, each check's outcome with its reason, and the ratios of step times."""

    job: str = ""
    outcomes: dict[str, tuple[str, str]] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)

    def named(self, outcome: str) -> list[str]:
        """The checks that ended so, each followed by its reason if it has one."""
        return [f"{name}: {why}" if why else name for name, (kind, why) in self.outcomes.items() if kind == outcome]

    def json(self) -> str:
        return json.dumps({outcome: self.named(outcome) for outcome in OUTCOMES} | {"ratios": self.ratios})

    def markdown(self) -> str:
        results = {
            name: ": ".join(filter(None, ("FAILED" if kind == FAILED else kind, why)))
            for name, (kind, why) in self.outcomes.items()
        }
        times = {name: f"{ratio:.2f}" for name, ratio in self.ratios.items()}
        counts = ", ".join(f"{len(self.named(outcome))} {outcome}" for outcome in OUTCOMES)
        tables = _table("Check", "Result", results), _table("Step time of distribute", "Ratio", times)
        return "\n\n".join(filter(None, (self.job, *tables, f"{counts}.")))


def _table(left: str, right: str, rows: dict[str, str]) -> str:
    width = max(map(len, [left, *rows]))
    cells = [(left, right), ("-" * width, "---"), *rows.items()]
    return "\n".join(f"| {name:{width}} | {text.replace('|', '/')} |" for name, text in cells) if rows else ""
