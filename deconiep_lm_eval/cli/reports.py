"""What each command prints when it is done."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.settings import SimulateSettings

if TYPE_CHECKING:
    from deconiep_lm_eval.experiments.report import Results
    from deconiep_lm_eval.study.demo import DemoResult
    from deconiep_lm_eval.study.paraphrase import ParaphraseResult
    from deconiep_lm_eval.study.simulate import Simulation
    from deconiep_lm_eval.training.train import TrainResult
    from deconiep_lm_eval.verdicts.standings import Standing


def training(result: "TrainResult") -> str:
    lines = [f"Saved the generator to {result.generator} (zeta {result.zeta:g}, {result.trained_items} items)."]
    if result.items_flagged:
        share = result.items_flagged / result.items_read
        lines.append(f"Flagged {result.items_flagged} of {result.items_read} items ({share:.1%}): {result.finding}.")
    elif result.finding:
        lines.append(
            f"Nothing was flagged: none of {result.items_read} items looks memorised, so the generator changes "
            "nothing. A faint leak, or one that the reference shares, would look the same."
        )
    if result.held_out_items:
        lines.append(
            f"KL to the reference on {result.held_out_items} held-out items: "
            f"{result.kl_before:.4f} before, {result.kl_after:.4f} after."
        )
    if result.items_flagged and not result.learned:
        lines.append("The generator learned nothing that carries over, so scoring refines each flagged item from afar.")
    elif not result.finding and not result.learned:
        lines.append(
            "The generator learned nothing: held-out KL fell by less than 5%. Either these items were not "
            "memorised, or it needs more items, or a larger --zeta, --lr or --epochs. A score that it leaves "
            "unchanged is no evidence that the checkpoint is clean."
        )
    return "\n".join([*lines, "", "Score with it:", f"  {result.command}"])


def audit(report: dict[str, Any], out: Path) -> str:
    from deconiep_lm_eval.verdicts.pages import CAVEAT, interval_text

    lines = [f"Verdict: {report['verdict']}", ""]
    for task in report["tasks"]:
        lines += [
            f"{task['task']} ({task['metric']}, {task['items']} items, 95% intervals): {task['verdict']}",
            f"  plain           {interval_text(task['plain'])}",
            f"  decontaminated  {interval_text(task['decontaminated'])}",
            f"  inflation      {interval_text(task['inflation'], '+')}",
            f"  second opinion {interval_text(task['second_opinion'], '+') if task['second_opinion'] else ' none'}",
            f"  memorised       {task['memorised_share']:.1%}, with {len(task['flagged'])} items flagged",
            f"  {task['reason']} {task['remedy'] or ''}".rstrip(),
            "",
        ]
    return "\n".join([*lines, CAVEAT, f"Wrote report.json, report.md and report.html to {out}."])


def leaderboard(standings: list["Standing"], out: Path) -> str:
    lines = ["plain  decontaminated  verdict       checkpoint"]
    for each in standings:
        if each.report:
            scores = f"{each.mean('plain'):.3f}  {each.mean('decontaminated'):<14.3f}"
            lines.append(f"{scores}  {each.report['verdict']:<12}  {each.model}")
        else:
            lines.append(f"{'':<21}  {'failed':<12}  {each.model}: {each.error}")
    return "\n".join([*lines, "", f"Wrote leaderboard.csv, leaderboard.md and leaderboard.html to {out}."])


def simulation(result: "Simulation", settings: SimulateSettings) -> str:
    from deconiep_lm_eval.harness.loading import tuned_model_args

    loading = without_secrets(settings.model_args)
    flags = {
        "--model": result.contaminated,
        "--reference": settings.base,
        "--tasks": settings.tasks,
        "--splits": result.splits,
        "--out": result.splits.with_name("generator"),
        "--model_args": tuned_model_args(loading) or None,
        "--reference_args": loading or None,
        "--device": settings.device,
        "--include_path": settings.include_path,
        "--metadata": settings.metadata and json.dumps(without_secrets(settings.task_metadata())),
        "--num_fewshot": settings.num_fewshot,
        "--system_instruction": settings.system_instruction,
    }
    words = [
        "deconiep",
        "train",
        *(str(word) for flag in flags.items() if flag[1] is not None for word in flag),
    ]
    words += ["--trust_remote_code"] * settings.trust_remote_code
    words += ["--apply_chat_template"] * settings.apply_chat_template
    words += ["--fewshot_as_multiturn=false"] * (not settings.fewshot_as_multiturn)
    return (
        f"Wrote {result.contaminated}, {result.clean} and {result.splits}.\n"
        f"{result.leaked} items leaked. Splits: {result.exact} exact, {result.auxiliary} auxiliary, "
        f"{result.untouched} untouched.\n\nTrain a generator on the auxiliary items:\n  {shlex.join(words)}"
    )


def experiment(results: "Results") -> str:
    again = " Repeat the command to try again what failed." if results.failed else ""
    return f"{results.text}\n\nWrote results.json, report.md and the plots to {results.out}.{again}"


def paraphrasing(result: "ParaphraseResult") -> str:
    lines = [
        f"{result.paraphrased} of {result.questions} questions have a paraphrase in {result.file}.",
        f"Of {result.rewrites} rewrites, rejected because the rewrite (some for several reasons):",
    ]
    for reason, count in result.rejections.items():
        lines.append(f"  {reason:<24}{count:>6}  {count / max(result.rewrites, 1):6.1%}")
    return "\n".join(lines)


def demo(result: "DemoResult") -> str:
    models = list(next(iter(result.scores.values())))
    lines = ["Accuracy, with 95% intervals", "", f"{'':<22}" + "".join(f"{model:<21}" for model in models)]
    for split, scores in result.scores.items():
        label = f"{split} ({next(iter(scores.values())).items})"
        cells = (f"{s.accuracy:.2f} [{s.low:.2f}, {s.high:.2f}]" for s in scores.values())
        lines.append(f"{label:<22}" + "".join(f"{cell:<21}" for cell in cells))
    note = (
        "No item was scored by a generator that trained on it. The decontaminated score should be near the clean\n"
        "one on leaked items, and near the contaminated one on unleaked items."
    )
    return "\n".join([*map(str.rstrip, lines), "", note])
