"""`deconiep_file`: a user's own benchmark as a harness task."""

from pathlib import Path
from string import ascii_uppercase
from typing import Any

import datasets

from deconiep_lm_eval.harness.files.final_answer import final_answer, reaches
from deconiep_lm_eval.harness.files.user_benchmark import read_benchmark
from deconiep_lm_eval.harness.fresh_task import FreshTask
from deconiep_lm_eval.harness.items import Doc, normalised
from deconiep_lm_eval.harness.lettered import lettered_prompt
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.errors import DeconIEPError


# Functions and not templates: the harness evaluates what a template yields, and cells must stay text.
def question_prompt(doc: Doc) -> str:
    return f"Question: {doc['question']}\nAnswer:"


def prompt_with_letters(doc: Doc) -> str:
    return lettered_prompt(doc["question"], doc["choices"])


def letters(doc: Doc) -> list[str]:
    return list(ascii_uppercase[: len(doc["choices"])])


def match_answer(doc: Doc, results: list[str]) -> dict[str, float]:
    """`exact_match`: of the result for a worked answer, or else of as many of the reply's lines as the answer has."""
    if final := final_answer(doc["answer"]):
        return {"exact_match": float(reaches(results[0], final))}
    lines = results[0].strip().splitlines()[: len(doc["answer"].splitlines())]
    written, wanted = (normalised(text).removesuffix(".") for text in (" ".join(lines), doc["answer"]))
    return {"exact_match": float(written == wanted)}


def _tokens_for(answer: str) -> int:
    """How many tokens a model may write for this answer. Its working may be longer than the file's."""
    return min(2048, 256 + len(answer) // 2) if final_answer(answer) else min(256, 16 + len(answer))


def _mean_of(*metrics: str) -> list[dict[str, Any]]:
    return [{"metric": metric, "aggregation": "mean", "higher_is_better": True} for metric in metrics]


class FileTask(FreshTask):
    """The task in `metadata["file"]`: multiple choice if the file has choices, and otherwise generative."""

    def __init__(self, config: dict[str, Any]) -> None:
        metadata = without_secrets(config.get("metadata") or {})
        if not metadata.get("file"):
            raise DeconIEPError('deconiep_file needs a file. Add --metadata \'{"file": "quiz.csv"}\'.')
        path = Path(str(metadata["file"])).expanduser()
        self._docs = read_benchmark(path, *map(metadata.get, ("columns", "answer_as", "column_order")))
        defaults: dict[str, Any] = {"test_split": "test", "fewshot_split": "test", "doc_to_target": "answer"}
        defaults |= {"output_type": "multiple_choice", "doc_to_text": question_prompt}
        if "choices" not in self._docs[0]:
            max_tokens = max(_tokens_for(doc["answer"]) for doc in self._docs)
            defaults |= {
                "output_type": "generate_until",
                "generation_kwargs": {"until": ["\nQuestion:"], "do_sample": False, "max_gen_toks": max_tokens},
                "process_results": match_answer,
                "metric_list": _mean_of("exact_match"),
            }
        elif metadata.get("lettered"):
            defaults |= {"doc_to_text": prompt_with_letters, "doc_to_choice": letters, "metric_list": _mean_of("acc")}
        else:
            defaults |= {"doc_to_choice": "choices", "metric_list": _mean_of("acc", "acc_norm")}
        overrides = {key: value for key, value in config.items() if key != "class"}
        super().__init__(config=defaults | overrides | {"metadata": metadata})

    def download(self, *_: Any, **__: Any) -> None:
        self.dataset = {"test": datasets.Dataset.from_list(self._docs)}
