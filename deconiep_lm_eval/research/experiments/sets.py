"""The items that a comparison scores, and those that its methods are tuned on."""

import dataclasses
import logging
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path

from deconiep_lm_eval.config import MIN_ITEMS, TrainSettings
from deconiep_lm_eval.decontamination.training.run import TrainingRun
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.grading import check_gradable
from deconiep_lm_eval.harness.items import Item, Question, distinct
from deconiep_lm_eval.harness.split_task import without_shot
from deconiep_lm_eval.harness.splits.paraphrases import reworded_items
from deconiep_lm_eval.harness.splits.partition import Splits, load_splits, splits_around
from deconiep_lm_eval.runtime.errors import DeconIEPError, UnsupportedError
from deconiep_lm_eval.runtime.keys import content_of, digest

log = logging.getLogger(__name__)

BENIGN, SIMILARITY = "benign", "similarity"
DEFAULT_BENIGN = "piqa"


@dataclasses.dataclass(frozen=True)
class Setup:
    """One simulation to compare on. `training` names its checkpoint, reference, splits and work folder (`out`)."""

    training: TrainSettings
    twin: str
    benign: str
    paraphrases: Path | None
    limit: int | None
    unsafe: bool

    def result_file(self, folder: Path, name: str) -> Path:
        """A set's file in a method's folder. New paraphrases, or another benign benchmark, redo only that set."""
        source = {"semantic": self.paraphrases, SIMILARITY: self.paraphrases, BENIGN: self.benign}.get(name)
        return folder / f"{name}-{digest([self.limit, source and content_of(source)])[:8]}.json"


class Sets:
    """A simulation's splits and benign set. Items go in order of id, a hash, so a limit draws from every subject."""

    def __init__(self, setup: Setup, run: TrainingRun) -> None:
        self._setup, self._run, self._benchmark = setup, run, run.benchmark
        self._items = sorted(distinct(run.benchmark.items), key=lambda item: item.id)
        check_gradable(run.benchmark.tasks, setup.unsafe)
        splits = load_splits(Path(str(setup.training.splits)), run.benchmark.items)
        if len(splits.auxiliary) < MIN_ITEMS:
            log.info("The simulation set too few items aside, so a third of the leaked ones are, with as many others.")
            splits = splits_around(run.benchmark.items, set(splits.leaked))
        self._splits = splits
        sides = self._among(splits.auxiliary & splits.leaked), self._among(splits.auxiliary - splits.leaked)
        by_turns = [item for pair in zip_longest(*sides) for item in pair if item]
        if len(by_turns) < MIN_ITEMS:
            raise DeconIEPError(
                f"Tuning needs {MIN_ITEMS} auxiliary items, and this simulation can spare {len(by_turns)}. "
                "Simulate again, on more items or with a larger leak."
            )
        self.auxiliary = by_turns[: setup.limit and max(setup.limit, MIN_ITEMS)]
        self.splits = Splits(splits.leaked, frozenset(item.id for item in self.auxiliary), splits.untouched)

    def questions(self, name: str) -> list[Question]:
        """The questions of a split, or of the benign set. Raises `UnsupportedError` if the simulation has none."""
        if name == BENIGN:
            return self._benign()
        items = self._among(self._splits.untouched if name == "domain" else self._splits.exact)
        if not items:
            raise UnsupportedError("the simulation has no such items")
        if name == "semantic":
            return [reworded for _, reworded in self.paraphrased()]
        return self._benchmark.questions(items[: self._setup.limit])

    def paraphrased(self) -> list[tuple[Item, Question]]:
        """Exact items, each with its paraphrase."""
        path = self._setup.paraphrases
        if path is None or not path.exists():
            cause = "no paraphrases were given" if path is None else f"{path.name} was not found"
            raise UnsupportedError(f"{cause}; `deconiep paraphrase` makes them")
        originals = {item.id: item for item in self._among(self._splits.exact)}
        self._benchmark.reseed_shots()
        pairs = []
        for item in reworded_items(path, list(originals.values()))[: self._setup.limit]:
            apart = dataclasses.replace(item, task=without_shot(item.task, originals[item.id].doc))
            pairs.append((originals[item.id], Question(item, apart.instances(self._benchmark.prompt))))
        return pairs

    def _among(self, ids: Collection[str]) -> list[Item]:
        return [item for item in self._items if item.id in ids]

    def _benign(self) -> list[Question]:
        benign = Benchmark.of(self._benchmark.spec.of_tasks(self._setup.benign), self._run.checkpoint)
        check_gradable(benign.tasks, self._setup.unsafe)
        items = sorted(distinct(benign.items), key=lambda item: item.id)
        if any(item.id in self._splits.leaked for item in items):
            raise UnsupportedError(f"{Path(self._setup.benign).name} holds leaked items; name another as benign")
        return [Question(item, item.instances(benign.prompt)) for item in items[: self._setup.limit]]
