"""Tune and read the cases of cases.py, and keep their readings in readings/. It resumes.

    python benchmarks/verdicts/make.py --work WORK [CASE ...]

A case that has readings is passed over. Delete its source's file to read it again.
"""

import argparse
import logging
from pathlib import Path

import stored
import torch
from cases import CASES
from reading import read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--work", type=Path, required=True)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    # A model that is sure of a template has many denormal numbers, with which each step takes ten times as long.
    torch.set_flush_denormal(True)
    for case in map(CASES.__getitem__, given.cases):
        if not stored.has(case):
            stored.keep(case, read(case, given.work.resolve()))
            print(case.name, flush=True)


if __name__ == "__main__":
    main()
