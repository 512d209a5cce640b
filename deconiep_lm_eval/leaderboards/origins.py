"""Where in a checkpoint's lineage a leak entered, as far as its ancestors are on the board."""

from collections.abc import Iterable, Mapping

from deconiep_lm_eval.auditing.lineage import same_model_key

_MILDEST_FIRST = ("pass", "inconclusive", "inflated")


class Verdicts:
    """Those of the models on a board, which are known by their `same_model_key`."""

    def __init__(self) -> None:
        self._verdicts, self._labels = dict[tuple[str | None, str], str](), dict[str, str]()

    def add(self, model: str, label: str, task: str, verdict: str) -> None:
        """Of a model that has several rows, the worst counts."""
        self._labels.setdefault(model, label)
        self._verdicts[model, task] = max(self.of(model, task) or verdict, verdict, key=_MILDEST_FIRST.index)

    def of(self, model: str | None, task: str) -> str | None:
        return self._verdicts.get((model, task))

    def origin(self, task: str, parents: Mapping[str, list[str]], reference: str | None) -> str | None:
        """For a checkpoint that is inflated on `task`, and is the first of `parents`. None if it has no ancestors."""
        if len(parents) < 2:
            return None
        own, keys = next(iter(parents)), {name: same_model_key(name) for name in parents}
        verdicts = {name: self.of(key, task) for name, key in keys.items()} | {own: "inflated"}
        labels = {name: self._labels.get(key, name) for name, key in keys.items()}

        def sentence(name: str) -> str:
            # What the reference knew too would not have shown.
            unsure = [each for each in parents[name] if keys[each] != reference and verdicts[each] != "pass"]
            where = "this checkpoint" if name == own else f"its ancestor {labels[name]}"
            if not unsure:
                return f"The leak entered at {where}."
            why = f"is {verdicts[unsure[0]] or 'not on the board'}"
            return f"The leak entered at {where} or before it: {labels[unsure[0]]} {why}."

        inflated = [name for name in parents if verdicts[name] == "inflated"]
        return " ".join(sentence(name) for name in inflated if _ancestors(name, parents).isdisjoint(inflated))


def _ancestors(name: str, parents: Mapping[str, Iterable[str]]) -> set[str]:
    found, waiting = set[str](), [name]
    while waiting:
        waiting += (new := set(parents[waiting.pop()]) - found)
        found |= new
    return found
