"""A generator as it is stored: config.json, model.safetensors, a model card and any stand-in."""

import dataclasses
import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import ModelCard, ModelCardData, ModelHubMixin, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from deconiep_lm_eval.config import FOLDS, checked_number
from deconiep_lm_eval.decontamination.generator import Architecture, Generator
from deconiep_lm_eval.decontamination.stand_in import STAND_IN, check_adapter
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import file_hash
from deconiep_lm_eval.runtime.migrations import migrated
from deconiep_lm_eval.runtime.storage import replacing, write_json

FORMAT_VERSION = 6
KIND = "deconiep-generator"
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
MAX_LAYERS = 256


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
    stand_in: dict[str, Any] | None = None
    """The `fingerprint` of the adapter, and the ids of the `items` that it was distilled on."""
    allowance: float = 0.0
    """A flagged item keeps its plain answer if that surprises the stand-in by fewer nats than this."""


class SavedGenerator(ModelHubMixin):
    """What `train` makes. `from_pretrained`, `save_pretrained` and `push_to_hub` work as on a model.

    With a gate there is a network for each fold, and otherwise just one.
    """

    def __init__(
        self, folds: Sequence[Generator], provenance: Provenance, card: str = "", stand_in: Path | None = None
    ) -> None:
        self.folds, self.provenance, self._card, self.stand_in = list(folds), provenance, card, stand_in
        self._network = nn.ModuleList(folds) if provenance.gate else folds[0]
        self.fingerprint = self.source = ""

    @property
    def generator(self) -> Generator:
        return self.folds[0]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self:
        """Load from a folder or a Hub id, strictly, and without drawing from the global random state.

        Args:
            pretrained_model_name_or_path: The folder that `train` wrote, in any release's format, or its Hub id.
            **options: The Hub's `revision`, `token`, `cache_dir`, `force_download` and `local_files_only`.
        """
        source = str(pretrained_model_name_or_path)
        folder = _locate(source, options)
        for name in (CONFIG, WEIGHTS):
            if not (folder / name).is_file():
                raise DeconIEPError(
                    f"The generator '{source}' is missing {name}. Give the whole folder that `deconiep train` wrote."
                )
        try:
            config = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
            config = migrated(config, "a DeconIEP generator", FORMAT_VERSION, f"'{source}'")
            provenance = Provenance(**{field.name: config[field.name] for field in dataclasses.fields(Provenance)})
            checked_number(f"zeta in {folder / CONFIG}", provenance.zeta)
            if file_hash(folder / WEIGHTS)[:16] != config["fingerprint"]:
                raise ValueError(f"{WEIGHTS} does not match the fingerprint in {CONFIG}")
            shape = Architecture(**config["architecture"])
            if not 0 < shape.layers <= MAX_LAYERS or shape.heads < 1 or shape.width % shape.heads:
                raise ValueError(f"impossible architecture {shape}")
            with torch.device("meta"):
                folds = [Generator(shape) for _ in range(FOLDS if provenance.gate else 1)]
            card = (folder / CARD).read_text(encoding="utf-8", errors="replace") if (folder / CARD).is_file() else ""
            checked_number(f"allowance in {folder / CONFIG}", provenance.allowance)
            if provenance.stand_in:
                check_adapter(folder / STAND_IN, provenance.stand_in["fingerprint"])
            saved = cls(folds, provenance, card, folder / STAND_IN if provenance.stand_in else None)
            saved._network.load_state_dict(load_file(folder / WEIGHTS), assign=True)
        except DeconIEPError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OSError, SafetensorError) as error:
            raise damaged(source, error) from None
        saved._network.eval().requires_grad_(False)
        saved.fingerprint, saved.source = config["fingerprint"], source
        return saved

    def _save_pretrained(self, save_directory: Path) -> None:
        with replacing(save_directory / WEIGHTS) as scratch:  # The weights may be mapped from that very file.
            save_file({name: t.detach().cpu().contiguous() for name, t in self._network.state_dict().items()}, scratch)
        if self.stand_in and self.stand_in.resolve() != (save_directory / STAND_IN).resolve():
            shutil.copytree(self.stand_in, save_directory / STAND_IN, dirs_exist_ok=True)
        self.fingerprint = file_hash(save_directory / WEIGHTS)[:16]
        header = {"format_version": FORMAT_VERSION, "kind": KIND, "fingerprint": self.fingerprint}
        shape = {"architecture": dataclasses.asdict(self.generator.shape)}
        write_json(save_directory / CONFIG, header | shape | dataclasses.asdict(self.provenance))

    def generate_model_card(self, *_: Any, **__: Any) -> ModelCard:
        return ModelCard(self._card or model_card(self.provenance, ""))


def model_card(provenance: Provenance, command: str) -> str:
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


def _locate(source: str, options: dict[str, Any]) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    remedy = "Give the folder that `deconiep train --out` wrote, or its Hub id."
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise DeconIEPError(f"The generator '{source}' was not found: there is no such folder. {remedy}")
    try:
        return Path(snapshot_download(source, allow_patterns=[CONFIG, WEIGHTS, CARD, f"{STAND_IN}/*"], **options))
    except Exception as error:  # The Hub client's errors share no base class.
        raise DeconIEPError(
            f"The generator '{source}' was not found: there is no such folder, and the Hub did not serve it "
            f"({type(error).__name__}). {remedy}"
        ) from None


def damaged(source: str, error: Exception) -> DeconIEPError:
    return DeconIEPError(
        f"The generator '{source}' is damaged or cut off ({type(error).__name__}: {error}). "
        "Copy or download it again, or train a new one."
    )
