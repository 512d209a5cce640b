"""How often the gate opened, for the results file."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

ItemKey = tuple[str, Hashable]


class Decision(NamedTuple):
    """What was done with an item. `reached` is whether δ brought the checkpoint to its target."""

    openness: float = 0.0
    reached: bool = True
    fold: int = 0


class Tally:
    def __init__(self) -> None:
        self.decisions: dict[ItemKey, Decision] = {}
        self.elsewhere: list[dict[str, Counter[str]]] = []

    def note(self, requests: Sequence[Any], decisions: Iterable[Decision]) -> None:
        """Record each request's decision. An item with several requests is as open as the most open of them."""
        latest: dict[ItemKey, Decision] = {}
        for request, decision in zip(requests, decisions, strict=False):
            doc_id = getattr(request, "doc_id", None)
            key = getattr(request, "task_name", None) or "", request.args[0] if doc_id is None else doc_id
            latest[key] = max(decision, latest.get(key, decision))
        self.decisions |= latest

    def counts(self) -> dict[str, Counter[str]]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for (task, _), decision in self.decisions.items():
            counts[task].update(items=1, opened=int(decision.openness > 0), uncorrected=int(not decision.reached))
        return counts

    def report(self) -> dict[str, Any]:
        by_task = self.counts()
        for counts in self.elsewhere:
            for task, of_task in counts.items():
                by_task[task].update(of_task)
        tasks = {task: _figures(counts) for task, counts in sorted(by_task.items())}
        return _figures(sum(by_task.values(), Counter())) | {"tasks": tasks}


def _figures(counts: Counter[str]) -> dict[str, Any]:
    share = counts["opened"] / max(1, counts["items"])
    return {name: counts[name] for name in ("items", "opened", "uncorrected")} | {"opened_share": share}
