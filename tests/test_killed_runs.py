"""Killed at any point and repeated, `audit` and `leaderboard` end with the same files."""

import gc
import importlib
import json
import os
import re
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from harness_runs import run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends SIGKILL")]
LLAMA = "transformers.models.llama.modeling_llama"


def contents(folder):
    """Less the time at which a report was made, and the hashes that cover that."""

    def content(file):
        if file.suffix == ".sqlite":
            with closing(sqlite3.connect(file)) as database:
                return sorted(database.execute("SELECT * FROM scores"))
        return file.name == ".seal" or re.sub(rb"\d{4}-\d\d-\d\dT[\d:]+\+00:00", b"", file.read_bytes())

    return {str(path.relative_to(folder)): path.is_dir() or content(path) for path in folder.rglob("*")}


def killed_at(point, words):
    """Runs the command in a fork that dies at its `point`th change to a file or a store. Returns whether it died."""
    from deconiep_lm_eval.cli.main import run as command

    def count(event, _):
        nonlocal point
        if event in ("os.rename", "os.remove", "os.rmdir", "sqlite3.connect") and (point := point - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        sys.addaudithook(count)
        code = command(words)
        Path("changes").write_text(str(-point))
        os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code != 2
    return code < 0


def main(words):
    for module in ("deconiep_lm_eval.leaderboards.leaderboard", "deconiep_lm_eval.auditing.correct", LLAMA):
        importlib.import_module(module)  # Once, for all forks.
    gc.freeze()

    out, cache = Path("out"), Path(os.environ["DECONIEP_CACHE"])
    killed_at(0, words)
    whole, changes = contents(out), int(Path("changes").read_text())
    # As it reads, as it corrects, and twice as it writes the reports.
    for point in (changes // 5, changes // 2, changes - 13, changes - 5):
        for folder in (out, cache):
            shutil.rmtree(folder)
        assert killed_at(point, words) and not killed_at(0, words)
        found = contents(out)
        assert not (differing := [name for name in whole | found if whole.get(name) != found.get(name)]), (
            point,
            differing,
        )


@pytest.mark.parametrize("name", ["audit", "leaderboard"])
def test_the_files_are_the_same(leaks, tmp_path, name):
    written = leaks.write("written.jsonl", [{"question": row["question"], "answer": "red"} for row in leaks.fresh[:4]])
    sampled = {"task": written, "gen_kwargs": "do_sample=true,temperature=1.0,max_gen_toks=4"}
    (tmp_path / "suite.yaml").write_text(json.dumps({"tasks": [{"task": leaks.file, "limit": 40}, sampled]}))
    words = [name, "--model" + "s" * (name != "audit"), leaks.model("whole"), "--reference", leaks.model("base")]
    words += ["--suite", "suite.yaml", "--log_samples", "--save-every", 0, "--out", "out"]
    run(sys.executable, __file__, *words, cwd=tmp_path, env={"DECONIEP_CACHE": str(tmp_path / "cache")})
    assert (next((tmp_path / "out").rglob("flagged.jsonl")).parent / "report.json").exists()
    assert any(file.stat().st_size for file in (tmp_path / "out").rglob("flagged.jsonl"))


if __name__ == "__main__":
    main(sys.argv[1:])
