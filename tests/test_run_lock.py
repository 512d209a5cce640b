"""One run at a time on an --out."""

import errno
import fcntl
import subprocess
import sys

import pytest

from deconiep_lm_eval import DeconIEPError
from deconiep_lm_eval.runtime.output_folder import locked

COMMANDS = {
    "audit": "--model m --tasks t --overwrite",
    "leaderboard": "--models m --tasks t --overwrite",
    "train": "--model m --reference r --tasks t --overwrite",
    "simulate": "--base m --tasks t --overwrite",
    "paraphrase": "--tasks t --overwrite",
    "demo": "--base m",
}


@pytest.mark.parametrize(
    ("command", "inside"), [*((command, False) for command in COMMANDS), ("audit", True), ("train", True)]
)
def test_a_second_run_is_refused_and_leaves_the_lock(cli, tmp_path, command, inside):
    out = tmp_path / "new" / "out.jsonl"
    with locked(out, inside=inside):
        before = set(tmp_path.rglob("*"))
        code, _, log = cli(command, *COMMANDS[command].split(), "--out", out)
        assert code == 2 and "Another run is writing to" in log and set(tmp_path.rglob("*")) == before
    assert not list(tmp_path.iterdir())


def test_a_killed_run_frees_it(tmp_path):
    script = "import sys; from deconiep_lm_eval.runtime.output_folder import locked\n"
    script += "with locked(sys.argv[1]): input('held\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "out"], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(DeconIEPError, match="Another run"), locked(tmp_path / "out"):
            pass
        process.kill()
    with locked(tmp_path / "out"):
        pass
    assert not list(tmp_path.iterdir())


def test_only_the_first_of_several_processes_takes_it(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, files in (("0", 1), ("1", 0)):
        monkeypatch.setenv("RANK", rank)
        with locked(tmp_path / "out"):
            assert len(list(tmp_path.iterdir())) == files


def test_a_file_system_without_locks_still_serves(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with locked(tmp_path / "out"):
        assert "has no locks" in caplog.text


def test_an_out_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DeconIEPError, match=r"--out .* cannot be written"), locked(tmp_path / "file" / "out"):
        pass
