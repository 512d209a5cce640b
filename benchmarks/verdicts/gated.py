"""Audit the reported leaks of 0.10 or more in full, δ included, and set each clean score beside the truth.

    python benchmarks/verdicts/gated.py --work WORK [CASE ...]

WORK is that of make.py. It resumes, and any finished report there is read again.
"""

import argparse
import logging
from pathlib import Path

import stored
import torch
from cases import CASES, SETS
from reading import settings_of

from deconiep_lm_eval import audit, read_report
from deconiep_lm_eval.reports.pages import clean_text
from deconiep_lm_eval.runtime.text_table import Table


def main() -> None:
    large = [case.name for case in SETS["reported"] if stored.true_inflation(case) >= 0.1]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=large)
    parser.add_argument("--work", type=Path, required=True)
    given, rows, errors = parser.parse_args(), [], []
    logging.disable(logging.WARNING)
    torch.set_flush_denormal(True)
    for case in map(CASES.__getitem__, given.cases):
        settings = settings_of(case, case.base, given.work.resolve())
        (task,) = (read_report(settings.out) if (settings.out / "report.json").exists() else audit(settings)).tasks
        truth = task.plain.value - stored.true_inflation(case)
        errors += [] if task.clean.value is None else [abs(task.clean.value - truth)]
        delta = (
            [task.plain.value - task.drop.value, task.placebo.skill_lost.value] if task.drop and task.placebo else []
        )
        figures = [f"{each:z.3f}" for each in delta] or ["", ""]
        rows.append([f"`{case.name}`", f"{task.plain.value:.3f}", f"{truth:.3f}", clean_text(task), *figures])
    note = f"The {len(errors)} values are {sum(errors) / len(errors):.3f} from the truth on average, "
    header = ["Case", "Plain", "Truth", "Clean", "With δ", "Skill that δ takes"]
    print(Table("", header, rows, note + f"and {max(errors):.3f} at worst.").markdown())


if __name__ == "__main__":
    main()
