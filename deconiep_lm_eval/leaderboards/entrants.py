"""The checkpoints of a leaderboard: from a list, a table, or a folder of the harness's results."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deconiep_lm_eval.data.tables import is_table, read_json, read_lines, read_table
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.models.arguments import arguments_where, parsed_arguments, with_adapter_as_peft

log = logging.getLogger(__name__)

# What says which weights were scored. The rest of a results file's arguments, which may run code, is not reused.
_IDENTIFYING = ("revision", "subfolder", "peft", "delta")


@dataclass(frozen=True)
class Entrant:
    """`published` holds the scores of its results files, by task and then by metric."""

    model: str
    model_args: str = ""
    reference: str | None = None
    published: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)

    @property
    def label(self) -> str:
        return ",".join([self.model, *sorted(arguments_where(self.model_args, _IDENTIFYING.__contains__))])


def listed_entrants(models: str) -> list[Entrant]:
    path = Path(models)
    if is_table(models):
        rows = read_table(path, required=["model"], bare="model")
        if nameless := [row.place for row in rows if not row.text("model")]:
            raise DeconIEPError(f"{nameless[0]}: the model is empty. Name a Hub id or a folder.")
        return [Entrant(row.text("model"), row.text("model_args"), row.text("reference") or None) for row in rows]
    from_file = path.suffix.lower() == ".txt" or path.is_file()
    names = [line for _, line in read_lines(path)] if from_file else models.split(",")
    return [Entrant(name.strip()) for name in names if name.strip() and not name.lstrip().startswith("#")]


def published_entrants(folder: Path) -> list[Entrant]:
    """Of several files for one model and task, the newest counts. Our own results are left out."""
    if not folder.is_dir():
        raise DeconIEPError(f"--results {folder} is not a folder. Give the one that `lm_eval --output_path` wrote.")
    found: dict[str, Entrant] = {}
    for path in sorted(folder.rglob("results_*.json"), key=lambda path: path.name):
        try:
            record = read_json(path)
            if record["config"].get("model") in ("deconiep", "estimated_clean") or "deconiep" in record["config"]:
                continue
            given = record["config"]["model_args"]
            given = parsed_arguments(given) if isinstance(given, str) else with_adapter_as_peft(given)
            own = [f"{key}={given[key]}" for key in _IDENTIFYING if given.get(key) not in (None, "", "main")]
            if any("," in pair for pair in own):
                raise DeconIEPError("a comma in an argument would make it several")
            entrant, scores = Entrant(str(given["pretrained"]), ",".join(own)), {**record["results"]}
        except (DeconIEPError, KeyError, TypeError, AttributeError) as error:
            log.warning(f"{path} is left out: it holds no results of a `pretrained` model ({error}).")
            continue
        found.setdefault(entrant.label, entrant).published.update(scores)
    return list(found.values())
