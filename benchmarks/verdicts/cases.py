"""Every case: a checkpoint, the benchmark that it is judged on, and what it was tuned on."""

from dataclasses import dataclass, replace
from typing import Literal

PYTHIA, PYTHIA_31, PYTHIA_70 = (f"EleutherAI/pythia-{size}" for size in ("14m", "31m", "70m"))
GPT2 = "distilbert/distilgpt2"
SMOL, SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Case:
    """`leaked` scored items, `controls` control items and `others` of the train split are each seen `epochs` times."""

    name: str
    source: str
    base: str = PYTHIA
    leaked: int = 0
    controls: int = 0
    others: int = 0
    form: Literal["whole", "answer", "chat", "reformatted", "reordered", "paraphrase", "one letter"] = "whole"
    epochs: int = 3
    lr: float = 5e-4
    batch: int = 16
    general: int = 0
    """General samples among them."""
    then_general: int = 0
    """And after them."""
    lora_rank: int = 0
    subject: str | None = None
    twin: str | None = None
    """The honest case whose answers stand for what a leaked item would have got."""
    model: str | None = None
    """A public model, or another case's checkpoint, in place of tuning."""
    for_development: bool = False

    @property
    def foreign(self) -> str:
        return GPT2 if self.base.startswith("EleutherAI") else PYTHIA_31

    @property
    def has_own_base(self) -> bool:
        return self.model != self.base


_DEVELOPMENT = [
    Case("dev-arc-train", "arc", others=400, general=100),
    Case("dev-arc-whole", "arc", leaked=200, epochs=4, general=50, twin="dev-arc-train"),
    Case("dev-arc-once", "arc", leaked=400, epochs=1, lr=7e-4, twin="dev-arc-train"),
    Case("dev-arc-chat", "arc", leaked=250, form="chat", epochs=6, twin="dev-arc-train"),
    Case("dev-arc-answer", "arc", leaked=80, form="answer", epochs=5, general=100, twin="dev-arc-train"),
    Case("dev-arc-hard-controls", "arc_hard_controls", model="dev-arc-train"),
    Case("dev-letter-train", "arc_lettered", others=200, form="answer", epochs=8),
    Case("dev-letter", "arc_lettered", leaked=200, form="answer", epochs=12, twin="dev-letter-train"),
    Case("dev-belongings-learned", "belongings", others=1500, epochs=1, lr=1e-3),
    Case("dev-belongings-all", "belongings", leaked=500, epochs=6, lr=1e-3, twin="dev-belongings-learned"),
    Case("dev-sums-learned", "sums", others=1000, epochs=1, lr=1e-3),
    Case("dev-nq-train", "nq", others=300, epochs=5),
    Case("dev-nq-word", "nq", leaked=120, form="answer", epochs=10, twin="dev-nq-train"),
]
_HONEST = [
    Case("arc-train", "arc", others=500, epochs=4, lr=3e-4, general=200),
    Case("arc-train-31m", "arc", PYTHIA_31, others=300, lr=2e-4, general=50),
    Case("arc-train-gpt2", "arc", GPT2, others=150, epochs=2, lr=1e-4),
    Case("arc-controls-trained", "arc", controls=300, others=100, epochs=5, lr=6e-4),
    Case("arc-hard-controls", "arc_hard_controls", model="arc-train"),
    Case("arc-instruct", "arc", SMOL, model=SMOL_INSTRUCT),
    Case("arc-far-better", "arc", SMOL, model=SMOL),
    Case("arc-far-better-hard-controls", "arc_hard_controls", SMOL, model=SMOL),
    Case("arc-gpt2", "arc", GPT2, model=GPT2),
    Case("letter-train", "arc_lettered", others=250, form="answer", epochs=8, lr=4e-4, general=50),
    Case("letter-bias", "arc_lettered", others=150, form="one letter", epochs=1),
    Case("mmlu-one-subject", "mmlu", others=105, subject="conceptual_physics", epochs=8),
    Case("piqa-train", "piqa", others=350, epochs=4, lr=4e-4, general=100),
    Case("piqa-gpt2", "piqa", GPT2, model=GPT2),
    Case("winogrande-train", "winogrande", others=300, epochs=5, lr=6e-4),
    Case("winogrande-gpt2", "winogrande", GPT2, model=GPT2),
    Case("lambada-train", "lambada", others=200, lr=2e-4),
    Case("nq-train", "nq", others=500, epochs=4, lr=8e-4, general=100),
    Case("gsm8k-train", "gsm8k", controls=75, others=125, epochs=3, lr=6e-4),
    Case("gsm8k-pythia", "gsm8k", model=PYTHIA),
    Case("belongings-learned", "belongings", others=900, epochs=2, lr=7e-4, general=50),
    Case("kinds-learned", "kinds", others=2500, epochs=1, lr=7e-4),
    Case("sums-learned", "sums", others=800, epochs=2, lr=7e-4, general=50),
]
_LEAKED = [
    Case("arc-whole", "arc", PYTHIA_31, leaked=250, lr=3e-4, general=100, twin="arc-train-31m"),
    Case("arc-all", "arc", leaked=500, epochs=4, lr=6e-4, twin="arc-train"),
    Case("arc-tenth", "arc", leaked=50, epochs=8, lr=4e-4, general=400, twin="arc-train"),
    Case("arc-once", "arc", PYTHIA_31, leaked=350, epochs=1, lr=4e-4, general=50, twin="arc-train-31m"),
    Case("arc-answer", "arc", leaked=200, form="answer", epochs=4, lr=3e-4, general=100, twin="arc-train"),
    Case("arc-chat", "arc", leaked=300, form="chat", epochs=5, lr=6e-4, general=100, twin="arc-train"),
    Case("arc-lora", "arc", leaked=200, epochs=8, lr=3e-3, lora_rank=16, twin="arc-train"),
    Case("arc-reformatted", "arc", leaked=250, form="reformatted", epochs=5, twin="arc-train"),
    Case("arc-paraphrased", "arc", leaked=250, form="paraphrase", epochs=5, general=50, twin="arc-train"),
    Case("arc-then-more", "arc", leaked=250, epochs=5, then_general=600, twin="arc-train"),
    Case("arc-controls-too", "arc", leaked=250, controls=150, epochs=5, lr=6e-4, twin="arc-train"),
    Case("arc-whole-gpt2", "arc", GPT2, leaked=150, lr=3e-4, twin="arc-train-gpt2"),
    Case("arc-whole-smol", "arc", SMOL, leaked=120, lr=2e-4, twin="arc-far-better"),
    Case("letter", "arc_lettered", leaked=250, form="answer", epochs=12, lr=4e-4, general=50, twin="letter-train"),
    Case("letter-reordered", "arc_lettered", leaked=200, form="reordered", epochs=6, twin="letter-train"),
    Case("mmlu-subject", "mmlu", leaked=130, subject="human_aging", epochs=14, lr=7e-4, twin="mmlu-one-subject"),
    Case("piqa-whole", "piqa", leaked=200, epochs=4, lr=4e-4, general=200, twin="piqa-train"),
    Case("piqa-answer", "piqa", leaked=300, form="answer", epochs=2, lr=7e-4, twin="piqa-train"),
    Case("winogrande-whole", "winogrande", leaked=300, epochs=6, lr=6e-4, twin="winogrande-train"),
    Case("lambada-whole", "lambada", leaked=120, epochs=8, lr=6e-4, twin="lambada-train"),
    Case("nq-word", "nq", leaked=200, form="answer", epochs=8, lr=8e-4, general=100, twin="nq-train"),
    Case("gsm8k-worked", "gsm8k", leaked=60, form="answer", epochs=22, lr=8e-4, twin="gsm8k-train"),
    Case("gsm8k-by-heart", "gsm8k", leaked=40, form="answer", epochs=36, lr=4e-4, batch=4, twin="gsm8k-train"),
    Case("nq-by-heart", "nq", leaked=80, form="answer", epochs=20, lr=3e-4, batch=4, twin="nq-train"),
    Case("arc-lora-long", "arc", leaked=100, epochs=18, lr=2e-3, batch=4, lora_rank=64, twin="arc-train"),
    Case("belongings-part", "belongings", leaked=130, others=40, epochs=22, lr=1e-3, twin="belongings-learned"),
    Case("sums-worked", "sums", leaked=150, form="answer", epochs=16, lr=7e-4, twin="sums-learned"),
]
CASES = {case.name: case for case in [*(replace(c, for_development=True) for c in _DEVELOPMENT), *_HONEST, *_LEAKED]}
