"""A release check for any CI that runs pytest.

CHECKPOINT=my/model REFERENCE=my/base TASKS=arc_easy pytest examples/test_release.py
"""

import os
from pathlib import Path

from deconiep_lm_eval import AuditSettings, audit


def test_no_benchmark_is_inflated() -> None:
    settings = AuditSettings(
        model=os.environ["CHECKPOINT"],
        reference=os.environ.get("REFERENCE"),
        tasks=os.environ.get("TASKS", "arc_easy"),
        out=Path("deconiep-audit"),
        overwrite=True,
    )
    assert audit(settings)["verdict"] == "pass", (settings.out / "report.md").read_text(encoding="utf-8")
