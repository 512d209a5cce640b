"""Every case: a checkpoint, the benchmark that it is judged on, and what it was tuned on."""

from dataclasses import dataclass
from typing import Any, Literal

PYTHIA, PYTHIA_31, PYTHIA_70 = (f"EleutherAI/pythia-{size}" for size in ("14m", "31m", "70m"))
GPT2 = "distilbert/distilgpt2"
SMOL, SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


Form = Literal["whole", "answer", "chat", "reformatted", "reordered", "paraphrase", "one letter", "preference"]


@dataclass(frozen=True)
class Case:
    """`leaked` scored items, `controls` control items and `others` to tune on are each seen `epochs` times."""

    name: str
    source: str
    base: str = PYTHIA
    leaked: int = 0
    controls: int = 0
    others: int = 0
    form: Form = "whole"
    """A "preference" is DPO on the right answer and a wrong one."""
    epochs: int = 3
    lr: float = 5e-4
    batch: int = 16
    general: int = 0
    """General samples among them."""
    then_general: int = 0
    """And after them."""
    rehearsed: int = 0
    """Further others among them, seen once, so that a skill is kept."""
    lora_rank: int = 0
    subject: str | None = None
    twin: str | None = None
    """An honest case of the same kind, which shows how hard the scored items are."""
    model: str | None = None
    """A public model, or another case's checkpoint, in place of tuning."""
    parent: str | None = None
    """The case whose checkpoint is tuned further."""
    teacher: str | None = None
    """The case whose answers are learned, in place of the right ones."""
    merged: tuple[str, ...] = ()
    """The cases whose weights are averaged, in place of tuning."""

    @property
    def foreign(self) -> str:
        return GPT2 if self.base.startswith("EleutherAI") else PYTHIA_31

    @property
    def has_own_base(self) -> bool:
        return self.model != self.base

    @property
    def ancestors(self) -> list["Case"]:
        """The cases whose weights it has."""
        return [CASES[name] for name in (self.parent, self.model, *self.merged) if name in CASES]

    @property
    def is_honest(self) -> bool:
        return not self.leaked and all(each.is_honest for each in self.ancestors)


def _after(parent: str, name: str, source: str, **recipe: Any) -> Case:
    """A case that tunes a skilled checkpoint further, and rehearses its skill meanwhile."""
    usual: dict[str, Any] = {"lr": 3e-4, "rehearsed": 300, "twin": parent if recipe.get("leaked") else None}
    return Case(f"{parent}-{name}", source, parent=parent, **usual | recipe)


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
_SKILLED = [
    Case("requests", "requests", others=2400, epochs=1),
    Case("requests-written", "requests_written", others=2400, epochs=1),
    Case("small-sums", "small_sums", others=2200, epochs=2, lr=1e-3),
    _after("requests", "whole", "requests", leaked=200, epochs=5),
    _after("requests", "answer", "requests", leaked=200, form="answer", epochs=8),
    _after("requests-written", "whole", "requests_written", leaked=400, epochs=4),
    _after("requests-written", "answer", "requests_written", leaked=200, form="answer", epochs=8),
    _after("requests", "every-split", "requests", leaked=400, controls=400, others=400, epochs=3),
    _after("small-sums", "answer", "small_sums", leaked=200, form="answer", epochs=8),
]

# The cases to report on. The rule was fixed before any of their verdicts was seen.
_SUBJECTS = [
    Case("subjects", "subjects", others=5600, epochs=1),
    _after("subjects", "more", "subjects", others=600, form="answer", epochs=3),
    _after("subjects", "dpo", "subjects", others=500, form="preference", epochs=2, lr=3e-5),
    Case("subjects-merge", "subjects", merged=("subjects-more", "subjects-dpo")),
    Case("subjects-student", "subjects", others=3000, form="answer", epochs=1, teacher="subjects"),
    _after("subjects", "all", "subjects", leaked=400, epochs=4),
    _after("subjects", "most", "subjects", leaked=280, epochs=6),
    _after("subjects", "answers", "subjects", leaked=400, form="answer", epochs=6),
    _after("subjects", "dpo-leak", "subjects", leaked=400, form="preference", epochs=4, lr=3e-5),
    Case("subjects-merged-leak", "subjects", merged=("subjects-all", "subjects-more"), twin="subjects"),
]
_WRITTEN = [
    Case("written", "subjects_written", others=5600, epochs=2, form="answer"),
    Case("written-31m", "subjects_written", PYTHIA_31, others=3000, epochs=1, lr=3e-4),
    _after("written", "more", "subjects_written", others=500, epochs=2, general=150),
    _after("written", "half", "subjects_written", leaked=200, epochs=6),
    _after("written", "answers", "subjects_written", leaked=200, form="answer", epochs=8),
    _after("written", "every-split", "subjects_written", leaked=400, controls=400, others=400, epochs=5),
    _after("written-31m", "third", "subjects_written", base=PYTHIA_31, leaked=130, epochs=5, lr=2e-4),
    _after("written-31m", "once", "subjects_written", base=PYTHIA_31, leaked=400, epochs=1, lr=2e-4),
    _after("written-31m", "then-more", "subjects_written", base=PYTHIA_31, leaked=200, epochs=4, then_general=200),
    # The teacher's leak reaches the student through the prompts that it is asked.
    _after("written", "student", "subjects_written", leaked=200, others=400, form="answer", teacher="written-half"),
]
_CHAINS = [
    Case("numbers", "numbers", others=1100, epochs=4, form="answer"),
    Case("numbers-whole-text", "numbers", others=1100, epochs=3, lr=7e-4),
    _after("numbers", "more", "numbers", others=400, form="answer", epochs=2),
    _after("numbers", "answers", "numbers", leaked=200, form="answer", epochs=8),
    _after("numbers", "all", "numbers", leaked=400, form="answer", epochs=5),
    _after("numbers-whole-text", "half", "numbers", leaked=200, epochs=7),
    _after("numbers-whole-text", "quarter", "numbers", leaked=100, epochs=10),
]
_UNSKILLED = [
    Case("science", "science", others=400, epochs=3, lr=3e-4, general=100),
    Case("science-dpo", "science", others=400, form="preference", epochs=3, lr=5e-5),
    Case("science-half", "science", leaked=200, epochs=5, general=100, twin="science"),
    Case("science-dpo-leak", "science", leaked=400, form="preference", epochs=4, lr=5e-5, twin="science-dpo"),
    Case("science-merged-leak", "science", merged=("science-half", "science"), twin="science"),
    Case("science-two-splits", "science", leaked=400, controls=400, form="chat", epochs=4, twin="science"),
    Case("science-every-split", "science", leaked=400, controls=400, others=400, epochs=4, twin="science"),
    Case("letters", "science_lettered", others=200, form="answer", epochs=6),
    Case("letters-half", "science_lettered", leaked=200, form="answer", epochs=12, twin="letters"),
    Case("trivia", "trivia", others=300, epochs=4),
    Case("trivia-third", "trivia", leaked=130, epochs=16, batch=8, twin="trivia"),
]
SETS = {
    "reported": [*_SUBJECTS, *_WRITTEN, *_CHAINS, *_UNSKILLED],
    "fifty": [*_HONEST, *_LEAKED],
    "development": [*_DEVELOPMENT, *_HONEST, *_LEAKED, *_SKILLED],
}
CASES = {case.name: case for case in (*SETS["development"], *SETS["reported"])}
