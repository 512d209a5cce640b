"""HumanEval's metric, offline. The limits stop accidents; they are no sandbox against hostile code."""

import contextlib
import functools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from math import comb
from pathlib import Path

from deconiep_lm_eval.harness.items import Doc
from deconiep_lm_eval.runtime.errors import DeconIEPError

CPU_SECONDS = 3
WALL_SECONDS = 15
MEMORY_BYTES = 2 * 2**30

# An exit code of 0 proves nothing, since a program can exit before its tests. Only reaching the end counts.
_RUNNER = """
import os, resource, sys
def run(end_marker, seconds, memory):
    source = sys.stdin.buffer.read()
    for limit, value in (("CPU", seconds), ("AS", memory), ("FSIZE", 2**24), ("CORE", 0)):
        resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (int(value), int(value)))
    del sys.argv[1:]
    exec(compile(source, "program", "exec"), {"__name__": "program"})
    open(end_marker, "w").close()
    os._exit(0)
run(*sys.argv[1:])
"""


def passes(program: str) -> bool:
    """Whether `program` runs to its end, in a process of its own and within the limits."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        end_marker = Path(folder, secrets.token_hex(16))
        with subprocess.Popen(
            [sys.executable, "-I", "-c", _RUNNER, str(end_marker), str(CPU_SECONDS), str(MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={"OMP_NUM_THREADS": "1", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
            start_new_session=True,
        ) as process:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(program.encode(errors="replace"), WALL_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # Its children too.
        return end_marker.exists()


@functools.cache
def _check_runner() -> None:
    if os.name != "posix" or not passes(""):
        raise DeconIEPError(
            "This system cannot run a program under limits on time and memory, so every solution would seem "
            "wrong. Run the HumanEval tasks on Linux."
        )


def whole_programs(resps: list[list[str]], docs: list[Doc]) -> list[list[str]]:
    return [[doc["prompt"] + body for body in bodies] for bodies, doc in zip(resps, docs, strict=True)]


def pass_at_k(references: list[str], predictions: list[list[str]], k: int | list[int]) -> dict[str, float]:
    """The probability that any of k samples out of n is right: 1 − C(wrong, k) / C(n, k) (Chen et al., 2021)."""
    _check_runner()
    (test,), (programs,) = references, predictions
    wrong = sum(not passes(f"{program}\n{test}") for program in programs)
    sizes = [size for size in ([k] if isinstance(k, int) else k) if size <= len(programs)]
    return {f"pass@{size}": 1 - comb(wrong, size) / comb(len(programs), size) for size in sizes}
