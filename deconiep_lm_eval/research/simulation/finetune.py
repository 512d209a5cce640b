"""Supervised fine-tuning of a base model, in full or with LoRA."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deconiep_lm_eval.backends import processes
from deconiep_lm_eval.backends.causal_lm import CausalLM, release_memory
from deconiep_lm_eval.backends.perturbation import sample_embeddings
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.config import SimulateSettings
from deconiep_lm_eval.decontamination.training.loop import Optimisation, fit
from deconiep_lm_eval.decontamination.training.memory import checkpoint_layers, in_passes, pass_budget


def fine_tune(
    arguments: dict[str, Any], samples: Sequence[Request], settings: SimulateSettings, work: Path, out: Path
) -> None:
    """Train for one pass over `samples`, in order, saving in `work`. The model appears at `out` when it is whole."""
    release_memory()  # The last one's model may not have been collected yet.
    torch.manual_seed(settings.seed)
    lm = CausalLM(**arguments).load_weights()
    model = lm.model.merge_and_unload() if lm.peft else lm.model
    stored_dtype, autocast = model.dtype, lm.mixed_precision_dtype
    if settings.lora_rank:
        from peft import LoraConfig, get_peft_model

        rank = settings.lora_rank
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")).eval()
    else:
        # Updates this small vanish in half-precision weights.
        model.float().requires_grad_(True)
        autocast = autocast or (torch.bfloat16 if stored_dtype != torch.float32 else None)
    if settings.gradient_checkpointing:
        checkpoint_layers(model)
    scorer = Scorer(model, autocast=autocast)
    scorer.verify(samples, pass_budget(scorer))

    def losses(step: Sequence[Request]) -> Iterator[Tensor]:
        tokens = sum(len(sample.targets) for sample in step)
        for group in in_passes(processes.my_share(step), lambda s: [s], scorer, settings.items_per_pass):
            yield -scorer.log_likelihoods(group, len(group)).sum() / tokens

    lr = settings.lr
    if lr is None:  # LoRA takes five times as much, since its adapters start from zero.
        lr = 2e-4 * min(1, 576 / sample_embeddings(model).shape[-1]) * (5 if settings.lora_rank else 1)
    size, state = settings.items_per_step, work / f"{out.name}.safetensors"
    fit(
        {name: weight for name, weight in model.named_parameters() if weight.requires_grad},
        [samples[start : start + size] for start in range(0, len(samples), size)],
        losses,
        Optimisation(f"Fine-tuning {out.name}", lr, settings.seed, state, settings.save_every),
    )
    with processes.all_wait() as is_main:
        if is_main:
            scratch = work / out.name
            shutil.rmtree(scratch, ignore_errors=True)
            (model.merge_and_unload() if settings.lora_rank else model).to(stored_dtype).save_pretrained(scratch)
            lm.tokenizer.save_pretrained(scratch)
            scratch.rename(out)
            state.unlink(missing_ok=True)
