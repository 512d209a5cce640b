"""How each older stored format becomes the next. Readers call `migrated`, and then know only the current format.

A version with no step here only gained keys that its reader has defaults for.
"""

import copy
import shlex
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal

from deconiep_lm_eval.runtime.storage import check_format_version

Json = dict[str, Any]
Format = Literal["an audit's report", "a DeconIEP generator", "a tuned method"]


def migrated(stored: Any, kind: Format, current: int, source: object) -> Json:
    """A stored record in the `current` format. One that is damaged may raise KeyError, TypeError or AttributeError."""
    check_format_version(stored, current, source, kind)
    record = stored if stored["format_version"] == current else copy.deepcopy(stored)
    for version in range(record["format_version"], current):
        if step := _STEPS.get((kind, version)):
            step(record)
    return dict(record, format_version=current)


def _report_1(report: Json) -> None:
    """Format 2 counts distinct items, and the items before any limit."""
    for task in report["tasks"]:
        task["distinct_items"] = task["items"]
        task["dataset"]["items"] = task["items"] if report["limit"] is None else None


def _report_2(report: Json) -> None:
    """Until format 3, the inflation was the plain score less the decontaminated one."""
    for task in report["tasks"]:
        task["drop"], task["estimated_clean"] = task["inflation"], task["decontaminated"]
        task["memorisation"] = "shown" if task["flagged"] or task["memorised_share"] else "none"


def _report_3(report: Json) -> None:
    """Until format 4, all tasks ran under the command's flags."""
    words = shlex.split(report["command"])
    flags = dict(pairwise(words))
    shared = {
        "num_fewshot": flags.get("--num-fewshot"),
        "apply_chat_template": "--apply-chat-template" in words,
        "fewshot_as_multiturn": "--fewshot-as-multiturn=false" not in words,
        "system_instruction": flags.get("--system-instruction"),
        "gen_kwargs": flags.get("--gen-kwargs"),
        "limit": report["limit"],
        "tolerance": report["tolerance"],
        "trust_reference": "--trust-reference" in words,
    }
    for task in report["tasks"]:
        task["settings"] = {"tasks": task["task"], **shared}


def _report_4(report: Json) -> None:
    """Format 5 has one clean score. No placebo had checked δ, so it stands unless the estimate disagreed."""
    for task in report["tasks"]:
        estimate = task["estimated_clean"]
        if task["verdict"] == "pass":
            task["clean"] = task["plain"] | {"method": "plain"}
        elif task["verdict"] == "inconclusive":
            low = 0.0 if task["reference_doubt"] else estimate["low"]
            high = max(estimate["high"], task["plain"]["high"])
            task["clean"] = {"value": None, "low": low, "high": high, "method": "range"}
        elif task["decontaminated"] and not task.get("disagreement"):
            task["clean"] = task["decontaminated"] | {"method": "delta"}
        else:
            task["clean"] = estimate | {"method": "estimate"}


def _generator_1(config: Json) -> None:
    """Format 1 had no gate."""
    config["gate"] = None


def _gate_without_reads_documents(gate: Json | None) -> None:
    """Every gate now finds an item's text by its document. Some once went by the prompt alone."""
    if gate is not None:
        gate.pop("reads_documents", None)
        gate.setdefault("shared_options", [])


def _generator_5(config: Json) -> None:
    """Until format 6, the reference gave the targets, and no placebo calibrated δ."""
    config |= {"stand_in": None, "allowance": 0.0}


def _tuned_2(record: Json) -> None:
    if record["method"] == "substitute":
        _gate_without_reads_documents(record["settings"]["gate"])


# By the format, and the version that the step starts from.
_STEPS: dict[tuple[Format, int], Callable[[Json], None]] = {
    ("an audit's report", 1): _report_1,
    ("an audit's report", 2): _report_2,
    ("an audit's report", 3): _report_3,
    ("an audit's report", 4): _report_4,
    ("a DeconIEP generator", 1): _generator_1,
    ("a DeconIEP generator", 4): lambda config: _gate_without_reads_documents(config["gate"]),
    ("a DeconIEP generator", 5): _generator_5,
    ("a tuned method", 2): _tuned_2,
}
