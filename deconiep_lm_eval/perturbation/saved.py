"""A generator as it is stored: config.json, model.safetensors and a model card."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.perturbation.generator import Architecture, Generator
from deconiep_lm_eval.settings import checked_number
from deconiep_lm_eval.storage import check_format_version, write_json

FORMAT_VERSION = 2
# A generator with no gate is still written in this version, which earlier releases read.
_UNGATED_VERSION = 1
KIND = "deconiep-generator"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
MAX_LAYERS = 256
FOLDS = 2


@dataclass(frozen=True)
class Provenance:
    """What a generator was trained for, and on."""

    zeta: float
    checkpoint: str
    checkpoint_fingerprint: str
    reference: str
    tasks: list[str]
    prompt: dict[str, Any]
    seed: int
    training: dict[str, Any]
    trained_items: list[str]
    gate: dict[str, Any] | None = None


@dataclass(frozen=True)
class SavedGenerator:
    """With a gate there is a generator for each fold, and otherwise just one."""

    folds: list[Generator]
    provenance: Provenance
    fingerprint: str

    @property
    def generator(self) -> Generator:
        return self.folds[0]


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def save_generator(folder: Path, generator: nn.Module, provenance: Provenance, command: str) -> None:
    """With a gate, `generator` is a list of them, one for each fold."""
    save_file({name: t.detach().cpu().contiguous() for name, t in generator.state_dict().items()}, folder / WEIGHTS)
    version = FORMAT_VERSION if provenance.gate else _UNGATED_VERSION
    header = {"format_version": version, "kind": KIND, "fingerprint": _file_hash(folder / WEIGHTS)}
    shape = dataclasses.asdict(next(part.shape for part in generator.modules() if isinstance(part, Generator)))
    facts = {name: value for name, value in dataclasses.asdict(provenance).items() if value is not None}
    write_json(folder / CONFIG, {**header, "architecture": shape, **facts})
    (folder / "README.md").write_text(_model_card(provenance, command), encoding="utf-8")


def _model_card(provenance: Provenance, command: str) -> str:
    front_matter = ModelCardData(library_name="deconiep-lm-eval", tags=["deconiep", "lm-eval"]).to_yaml()
    # Names go in an indented block, where Markdown leaves them as text.
    facts = [
        f"checkpoint: {provenance.checkpoint}",
        f"reference:  {provenance.reference}",
        f"tasks:      {', '.join(provenance.tasks)}",
        f"zeta:       {provenance.zeta:g}",
        f"items:      {len(provenance.trained_items)}",
        f"gate:       {provenance.gate['finding'] if provenance.gate else 'off'}",
        "",
        command,
    ]
    block = "\n".join(f"    {line}".rstrip() for line in "\n".join(facts).split("\n"))
    return (
        f"---\n{front_matter}\n---\n\n# A DeconIEP generator\n\n"
        "It adds a bounded perturbation to the prompt embeddings of one checkpoint, which moves its answers "
        "towards those of a reference model. A lower score under it is not by itself evidence of a leak.\n\n"
        f"{block}\n"
    )


def _locate(source: str, revision: str | None, token: str | None) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    remedy = "Give the folder that `deconiep train --out` wrote, or its Hub id."
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise DeconIEPError(f"The generator '{source}' was not found: there is no such folder. {remedy}")
    try:
        return Path(snapshot_download(source, revision=revision, token=token, allow_patterns=[CONFIG, WEIGHTS]))
    except Exception as error:  # The Hub client's errors share no base class.
        raise DeconIEPError(
            f"The generator '{source}' was not found: there is no such folder, and the Hub did not serve it "
            f"({type(error).__name__}). {remedy}"
        ) from None


def load_generator(source: str, revision: str | None = None, token: str | None = None) -> SavedGenerator:
    """Load from a folder or the Hub, strictly, and without drawing from the global random state."""
    folder = _locate(source, revision, token)
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise DeconIEPError(
                f"The generator '{source}' is missing {name}. Give the whole folder that `deconiep train` wrote."
            )
    try:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        check_format_version(config, FORMAT_VERSION, f"'{source}'", "a DeconIEP generator")
        gated = config["format_version"] > _UNGATED_VERSION
        given = config | {"gate": {**config["gate"]} if gated else None}
        provenance = Provenance(**{field.name: given[field.name] for field in dataclasses.fields(Provenance)})
        checked_number(f"zeta in {folder / CONFIG}", provenance.zeta)
        if _file_hash(folder / WEIGHTS) != config["fingerprint"]:
            raise ValueError(f"{WEIGHTS} does not match the fingerprint in {CONFIG}")
        shape = Architecture(**config["architecture"])
        if not 0 < shape.layers <= MAX_LAYERS or shape.heads < 1 or shape.width % shape.heads:
            raise ValueError(f"impossible architecture {shape}")
        with torch.device("meta"):
            folds = [Generator(shape) for _ in range(FOLDS if gated else 1)]
        (nn.ModuleList(folds) if gated else folds[0]).load_state_dict(load_file(folder / WEIGHTS), assign=True)
    except DeconIEPError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise damaged(source, error) from None
    return SavedGenerator([fold.eval().requires_grad_(False) for fold in folds], provenance, config["fingerprint"])


def damaged(source: str, error: Exception) -> DeconIEPError:
    return DeconIEPError(
        f"The generator '{source}' is damaged or cut off ({type(error).__name__}: {error}). "
        "Copy or download it again, or train a new one."
    )
