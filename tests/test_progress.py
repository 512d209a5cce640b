import io
import logging
import re
import time

import pytest

from deconiep_lm_eval import AuditSettings, audit
from deconiep_lm_eval.runtime import progress
from deconiep_lm_eval.runtime.progress import RunProgress, overall_progress, step


def test_work_is_weighed_by_its_tokens_and_each_part_alike():
    overall = RunProgress(parts=2)
    overall.expect("short", "reads", 100, 10)
    overall.expect("long", "reads", 100, 30)
    assert "time left unknown" in overall.status()
    overall.task, overall.step = "short", "reads"
    overall.advance(100)
    assert overall.share == 1 / 8 and re.search(r"about \d\d:\d\d left: short, reads", overall.status())
    overall.finish_part()
    assert overall.share == 1 / 2


def test_with_no_terminal_an_audit_writes_plain_lines_that_reach_the_end(leaks, tmp_path, monkeypatch, capsys, caplog):
    shares, advance = [], RunProgress.advance
    monkeypatch.setattr(RunProgress, "advance", lambda self, count: advance(self, count) or shares.append(self.share))
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setenv("DECONIEP_CACHE", str(tmp_path / "cold"))
    given = {"model": leaks.model("clean"), "reference": leaks.model("base"), "tasks": f"{leaks.file},{leaks.controls}"}
    capsys.readouterr()
    with caplog.at_level(logging.INFO):
        audit(AuditSettings(**given, limit=30, out=tmp_path))
    assert shares == pytest.approx([0.25, 0.5, 0.75, 1], abs=0.03)
    assert (
        re.search(r"\d+% done, .* left: .*the checkpoint scores", caplog.text) and "\r" not in capsys.readouterr().err
    )


def test_a_terminal_gets_one_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with overall_progress() as overall, step("ItemLikelihoods", 4) as advance:
        overall.expect("", "ItemLikelihoods", 4, 1)
        advance()
        for _ in range(600):
            time.sleep(0.05 * (" 25%|" not in terminal.getvalue()))
    assert " 25%|" in terminal.getvalue() and "Reading:" not in terminal.getvalue()
