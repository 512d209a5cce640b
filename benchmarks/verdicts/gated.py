"""Audit some leaked cases in full, δ included, and set the decontaminated score beside the truth.

    python benchmarks/verdicts/gated.py --work WORK [CASE ...]

WORK is that of make.py. A case whose name ends in :foreign is audited against its foreign reference.
"""

import argparse
import logging
from pathlib import Path

import stored
import torch
from cases import CASES
from reading import settings_of

from deconiep_lm_eval import audit
from deconiep_lm_eval.reports.pages import interval_text
from deconiep_lm_eval.runtime.text_table import Table

_CASES = ("letter", "gsm8k-by-heart", "arc-chat", "arc-whole", "arc-whole-smol:foreign")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=_CASES)
    parser.add_argument("--work", type=Path, required=True)
    given, rows = parser.parse_args(), []
    logging.disable(logging.WARNING)
    torch.set_flush_denormal(True)
    for name in given.cases:
        case = CASES[name.removesuffix(":foreign")]
        reference = case.base if name == case.name else case.foreign
        (task,), truth = audit(settings_of(case, reference, given.work.resolve())).tasks, stored.true_inflation(case)
        scores = f"{task.plain.value:.3f}", f"{task.plain.value - truth:.3f}"
        removed, flagged = (
            (task.plain.value - task.clean_score.value) / truth,
            f"{len(task.flagged)}, {task.uncorrected}",
        )
        figures = [*scores, interval_text(task.decontaminated), f"{removed:.0%}", flagged]
        rows.append([name, str(task.items), task.verdict, *figures])
    header = ["Case", "Items", "Verdict", "Plain", "Truth", "Decontaminated", "Removed", "Flagged, uncorrected"]
    print(Table("", header, rows).markdown())


if __name__ == "__main__":
    main()
