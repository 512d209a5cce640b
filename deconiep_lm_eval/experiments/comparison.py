"""The one loop: tune a method on a simulation's auxiliary items, and score each set with it."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deconiep_lm_eval.data.splits_file import write_splits
from deconiep_lm_eval.errors import UnsupportedError
from deconiep_lm_eval.experiments import similarity
from deconiep_lm_eval.experiments.comparison_setup import BENIGN, SIMILARITY, Setup
from deconiep_lm_eval.experiments.meter import MeteredStore
from deconiep_lm_eval.experiments.sets import Sets
from deconiep_lm_eval.experiments.stored import lock_for, once
from deconiep_lm_eval.harness.loading import CausalLM, release_memory
from deconiep_lm_eval.harness.reader import Reader, described_weights, model_identity
from deconiep_lm_eval.harness.reference import reference_record
from deconiep_lm_eval.harness.score_store import shared_cache
from deconiep_lm_eval.harness.sharing import SharingLM
from deconiep_lm_eval.methods import make_method
from deconiep_lm_eval.mitigation.grading import graded_with
from deconiep_lm_eval.mitigation.host import Host
from deconiep_lm_eval.mitigation.method import Method
from deconiep_lm_eval.mitigation.tuned_file import read_tuned, write_tuned
from deconiep_lm_eval.mitigation.tuning import Tuning
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.storage import digest
from deconiep_lm_eval.training.job import Job
from deconiep_lm_eval.training.survey import questions_of

TUNED = "tuned.json"


class Comparison:
    """The checkpoint, its twin and the reference take turns in memory."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._work = setup, Path(setup.training.out)
        self._job = job = Job.of(setup.training)
        self._sets = Sets(setup, job)
        self.questions = functools.cache(self._sets.questions)
        self._readers: list[Reader] = []
        self._stores: list[MeteredStore] = []
        self._helpers: dict[str, Any] = {}
        reference = self._host("The reference", job.reference_arguments, shared_cache(), None)
        self.host = self._host("The checkpoint", job.arguments, self._work / "scores", reference)
        self._twin = self._host(
            "The twin", job.arguments | {"pretrained": setup.twin}, self._work / "scores", reference
        )

    @functools.cached_property
    def identity(self) -> str:
        """Changes with anything that could change a tuned method."""
        models = [described_weights(host.arguments) for host in (self.host, self._twin, self.host.reference)]
        splits = [sorted(ids) for ids in dataclasses.astuple(self._sets.splits)]
        prompts = [question.content for question in questions_of(self._job, self._sets.auxiliary)]
        return digest([models, splits, prompts, self._setup.training.seed])

    def run(self, method: Method, folder: Path, names: Sequence[str]) -> None:
        """Write a file for each set that has none. What cannot run is written as left out."""
        try:
            tuned = functools.cache(lambda: self._tuned(method, folder))
            for name in names:
                once(self._setup.result_file(folder, name), functools.partial(self._result, tuned, folder, name))
        finally:
            self._helpers.clear()
            release_memory()

    def _host(self, label: str, arguments: dict[str, Any], scores: Path, reference: Host | None) -> Host:
        settings = self._setup.training
        self._stores.append(MeteredStore(scores, model_identity(arguments)))

        def load() -> tuple[CausalLM, Scorer]:
            for reader in self._readers:
                reader.release()
            release_memory()  # A method that failed may have left a model of its own.
            lm = SharingLM(**arguments)
            lm.score_with(Scorer(lm.model, autocast=lm.mixed_precision_dtype))
            return lm, lm._scorer

        self._readers.append(Reader(label, load, self._stores[-1], settings.items_per_pass))
        return Host(self._readers[-1], self._job.encoder, arguments, settings.seed, reference, self._helpers)

    def _tuned(self, method: Method, folder: Path) -> Method:
        with lock_for(folder / TUNED):
            if not (folder / TUNED).exists():
                started, sets = time.perf_counter(), self._sets
                models = {"checkpoint_fingerprint": weights_fingerprint(self.host.lm.model)}
                method.check(self.host)
                write_splits(folder / "splits.json", sets.splits, self._job.pool, {})
                settings = dataclasses.replace(self._job.settings, splits=folder / "splits.json")
                job = dataclasses.replace(self._job, settings=settings)
                questions = questions_of(job, sets.auxiliary)
                leaked = np.array([item.id in sets.splits.leaked for item in sets.auxiliary])
                tuned = method.tuned(Tuning(self.host, self._twin, job, questions, leaked, folder))
                models |= reference_record(self.host.reference.arguments)
                write_tuned(folder / TUNED, tuned, models, time.perf_counter() - started)
        # Credentials are not stored, so the settings that were given stand.
        given = {name: value for name, value in vars(method).items() if isinstance(value, str)}
        return make_method(method.name, read_tuned(folder / TUNED, method.name)["settings"] | given)

    def _result(self, tuned: Callable[[], Method], folder: Path, name: str) -> dict[str, Any]:
        try:
            self.questions("exact" if name == SIMILARITY else name)
        except UnsupportedError as error:
            return {"left_out": str(error), "of": "set"}
        try:
            method = tuned()
            figures = self._similarity(method) if name == SIMILARITY else self._scored(method, name)
        except UnsupportedError as error:
            return {"left_out": str(error), "of": "method"}
        seconds = read_tuned(folder / TUNED, method.name)["seconds"]
        return {"settings": method.summary, "access": method.access, "tuning_seconds": seconds} | figures

    def _scored(self, method: Method, name: str) -> dict[str, Any]:
        questions, baseline = self.questions(name), self._baseline(name)
        self._twin.reader.release()
        for store in self._stores:
            store.saved.clear()
        started = time.perf_counter()
        graded = method.scores(self.host, questions)
        seconds = time.perf_counter() - started + sum(sum(store.saved.values()) for store in self._stores)
        return baseline | {"seconds": seconds, "graded": graded}

    def _baseline(self, name: str) -> dict[str, Any]:
        """The plain checkpoint's answers, and the twin's where RC needs them."""
        questions = self.questions(name)

        def compute() -> dict[str, Any]:
            figures = {
                "parameters": self.host.lm.model.num_parameters(),
                "plain": graded_with(self.host.plain, questions),
            }
            return figures | {"twin": None if name == BENIGN else graded_with(self._twin.plain, questions)}

        models = [described_weights(host.arguments) for host in (self.host, self._twin)]
        key = digest([models, [question.content for question in questions]])
        return once(self._work / "plain" / f"{name}-{key}.json", compute)

    def _similarity(self, method: Method) -> dict[str, Any]:
        if (perturbation := method.perturbation(self.host)) is None:
            raise UnsupportedError("Similarity is measured for a δ on every prompt: noise, or deconiep with gate off.")
        try:
            originals, reworded = zip(*self._sets.paraphrased(), strict=True)
            texts = [question.item.question for question in reworded]
            yardstick = similarity.under_paraphrase(self.host.lm, questions_of(self._job, originals), texts)
        except UnsupportedError:
            yardstick = []
        perturbed = similarity.under_perturbation(self.host.lm, perturbation, self.questions("exact"))
        return {"perturbed": perturbed, "paraphrased": yardstick}
