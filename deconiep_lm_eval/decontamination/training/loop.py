"""The optimisation loop of `train` and `simulate`: seeded, data-parallel, and resumed from checked files."""

import json
import logging
import math
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from deconiep_lm_eval.backends import processes
from deconiep_lm_eval.runtime import progress
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.output_folder import OutputFolder
from deconiep_lm_eval.runtime.storage import replacing

log = logging.getLogger(__name__)

T = TypeVar("T")
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class DivergedError(DeconIEPError):
    """A loss is NaN or infinite. The same settings would fail again."""


@dataclass(frozen=True)
class Optimisation:
    label: str
    lr: float
    seed: int
    state: Path
    save_every: float


@contextmanager
def resumable(output: OutputFolder, job: object) -> Iterator[None]:
    """Take up `job`'s unfinished work, and publish its result if the block ends well."""
    with processes.all_wait() as is_main:
        if is_main:
            output.begin(job)
            for model in output.result.iterdir():
                if model.is_dir() and not reusable(model):
                    shutil.rmtree(model)
    try:
        yield
    except DeconIEPError as error:
        # Leftovers would block a run with corrected settings, so they stay only if they are worth resuming.
        useless = isinstance(error, DivergedError) or not any(output.partial.glob("*.safetensors"))
        if is_main and useless and not any(output.result.iterdir()):
            output.discard()
        raise
    with processes.all_wait():
        if is_main:
            output.publish()


def fit(
    parameters: Mapping[str, nn.Parameter],
    steps: Sequence[T],
    losses: Callable[[T], Iterable[Tensor]],
    plan: Optimisation,
) -> None:
    """One Adam update for each of `steps`. `losses` yields this process's parts of a step's loss."""
    weights = list(parameters.values())
    optimiser = torch.optim.AdamW(weights, lr=plan.lr, weight_decay=0, fused=True)
    done = _restore(plan.state, parameters, optimiser) if reusable(plan.state) else 0
    if done:
        log.info(f"{plan.label}: resuming after step {done} of {len(steps)}.")
    next_save = time.monotonic() + plan.save_every
    with progress.step(plan.label, len(steps), done, hidden=not processes.is_main()) as advance:
        for number in range(done, len(steps)):
            # Dropout depends on the step alone, so a resumed run draws what a whole one would.
            torch.manual_seed(int(digest([plan.seed, number, processes.rank()])[:15], 16))
            total = torch.zeros((), device=weights[0].device)
            for loss in losses(steps[number]):
                loss.backward()
                total += loss.detach().to(total.device)
            for weight in weights:
                # A process with no items in this step, or an expert that no token chose.
                weight.grad = processes.sum_in_place(torch.zeros_like(weight) if weight.grad is None else weight.grad)
            value, norm = float(processes.sum_in_place(total)), float(nn.utils.clip_grad_norm_(weights, 1.0))
            if not math.isfinite(value + norm):
                raise DivergedError(
                    f"{plan.label}: the loss or its gradient turned NaN or infinite at step {number + 1}. Nothing "
                    "was saved. Lower --lr, or use dtype=bfloat16 or float32 in place of float16."
                )
            optimiser.param_groups[0]["lr"] = plan.lr * _schedule(number, len(steps))
            optimiser.step()
            optimiser.zero_grad()
            advance(loss=f"{value:.3f}")
            if processes.is_main() and (began := time.monotonic()) >= next_save:
                _save(plan.state, parameters, optimiser, number + 1)
                # A fully tuned 7B model's state is 84 GB. Saving must not take over the run.
                next_save = time.monotonic() + max(plan.save_every, 10 * (time.monotonic() - began))


def _schedule(step: int, steps: int) -> float:
    """The factor on the learning rate: linear warm-up over a twentieth of the run, then linear decay."""
    warm_up = max(1, steps // 20)
    return min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


def _save(path: Path, parameters: Mapping[str, nn.Parameter], optimiser: torch.optim.Optimizer, done: int) -> None:
    tensors = {f"weight/{name}": weight.detach() for name, weight in parameters.items()}
    for name, weight in parameters.items():
        tensors |= {f"{moment}/{name}": optimiser.state[weight][moment] for moment in _MOMENTS}
    save_tensors(path, tensors, done=str(done))


def _restore(path: Path, parameters: Mapping[str, nn.Parameter], optimiser: torch.optim.Optimizer) -> int:
    with safe_open(path, "pt") as saved, torch.no_grad():
        for name, weight in parameters.items():
            weight.copy_(saved.get_tensor(f"weight/{name}"))
            optimiser.state[weight] = {
                moment: saved.get_tensor(f"{moment}/{name}").to(weight.device, copy=True) for moment in _MOMENTS
            }
        return int(saved.metadata()["done"])


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: str) -> None:
    whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        save_file(whole, scratch, metadata=notes | {"checksum": _checksum(sorted(whole.items()), notes)})


def reusable(path: Path) -> bool:
    """Whether a file, or a model's folder, is there and whole. Warns of one that is damaged."""
    if not path.exists():
        return False
    damaged = [file for file in (path.iterdir() if path.is_dir() else [path]) if not _is_whole(file)]
    if damaged and processes.is_main():
        log.warning(f"{damaged[0]} is damaged, so that work is done again.")
    return not damaged


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            with safe_open(file, "pt") as saved:
                notes = saved.metadata() or {}
                if checksum := notes.pop("checksum", None):  # A model's weights have none.
                    return checksum == _checksum(((key, saved.get_tensor(key)) for key in sorted(saved.keys())), notes)
    except (ValueError, SafetensorError):
        return False
    return True


def _checksum(tensors: Iterable[tuple[str, Tensor]], notes: Mapping[str, str]) -> str:
    total = zlib.crc32(json.dumps(notes, sort_keys=True).encode())
    for name, tensor in tensors:
        total = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total))
    return str(total)
