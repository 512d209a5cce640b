"""Reports and tables as Markdown and HTML, in which a benchmark's or a user's text stays text."""

import math
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from deconiep_lm_eval.reports.report_file import clean_score_name
from deconiep_lm_eval.runtime.storage import write_text
from deconiep_lm_eval.runtime.text_table import as_cell, as_code
from deconiep_lm_eval.stats.coverage import UNFIT

# What a reader must know before acting on a verdict.
CAVEAT = (
    "This is statistical evidence about a checkpoint. It does not say how items got into training data, or whether "
    "anyone knew. A leak that the reference shares cannot be seen, and a faint one can be missed."
)


def interval_text(estimate: dict[str, float] | None, sign: str = "") -> str:
    if estimate is None:
        return "none"
    return "{:{sign}z.3f} [{:{sign}z.3f}, {:{sign}z.3f}]".format(
        *map(estimate.get, ("value", "low", "high")), sign=sign
    )


def item_count(task: dict[str, Any]) -> str:
    rows, distinct = task["items"], task.get("distinct_items", task["items"])
    return f"{rows}" if distinct == rows else f"{rows} ({distinct} distinct)"


def coverage_text(task: dict[str, Any]) -> str:
    def smallest(kind: dict[str, Any]) -> str:
        size = f"{kind['items']} items, worth" if kind["items"] else "a gain of"
        return f"{kind['kind']} (seen from {size} {kind['gain']:.3f})"

    looked = "; ".join(map(smallest, task["looked_for"])) or "no kind of leak in full"
    missed = "; ".join(f"{kind['kind']} ({kind['why']})" for kind in task["not_looked_for"])
    return f"Looked for: {looked}. Could not look for: {missed}."


def controls_text(task: dict[str, Any]) -> str:
    """Without their source, which is a user's text."""
    if not (controls := task["controls"]):
        return "none"
    use = (
        UNFIT.get(controls["fitness"]) or f"the gap, allowing for difficulty, is {interval_text(controls['gap'], '+')}"
    )
    return f"{controls['items']} items that score {controls['score']['value']:.3f}; {use}"


def flagged_text(task: dict[str, Any]) -> str:
    rate = task["false_discovery_rate"]
    false = "" if rate is None else f", at a false discovery rate of {math.ceil(100 * rate)}% or less"
    unknown = ", at a false discovery rate that only usable controls could give" * bool(task["flagged"] and not false)
    return f"{task['memorised_share']:.1%}, with {len(task['flagged'])} items flagged{false}{unknown}"


def settings_text(task: dict[str, Any]) -> str:
    """It holds a user's text."""
    given = task.get("settings", {})
    parts = [task["metric"].removesuffix(",none"), f"{task['dataset']['num_fewshot']}-shot"]
    parts += ["chat template"] * bool(given.get("apply_chat_template"))
    parts += ["system instruction"] * bool(given.get("system_instruction"))
    return ", ".join(filter(None, [*parts, given.get("gen_kwargs")]))


def tolerance_text(report: dict[str, Any]) -> str:
    own = sorted({task["settings"]["tolerance"] for task in report["tasks"]})
    return f"{own[0]:g}" if len(own) == 1 else f"{own[0]:g} to {own[-1]:g}, by task"


def most_flagged_first(task: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(task["subjects"], key=lambda subject: -subject["flagged"] / subject["items"])


def failure_text(report: dict[str, Any]) -> str:
    """Why --fail-on memorisation makes more of the exit code than the verdict does."""
    found = {task["memorisation"] for task in report["tasks"]} - {"none"}
    if report["fail_on"] != "memorisation" or not found or report["verdict"] == "inflated":
        return ""
    return f"Memorisation is {min(found)}, so the audit fails under --fail-on memorisation."


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=select_autoescape(["html"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"code": as_code, "cell": as_cell, "interval": interval_text, "item_count": item_count}
_TEMPLATES.filters |= {"coverage": coverage_text, "controls": controls_text, "flagged": flagged_text}
_TEMPLATES.filters |= {"failure": failure_text, "clean_name": clean_score_name, "settings": settings_text}
_TEMPLATES.filters |= {"tolerance": tolerance_text, "subjects": most_flagged_first}


def asset(name: str) -> str:
    return (Path(__file__).with_name("templates") / name).read_text(encoding="utf-8")


def write_page(path: Path, **values: Any) -> None:
    """From the template that has the file's name."""
    write_text(path, _TEMPLATES.get_template(path.name).render(caveat=CAVEAT, **values))
