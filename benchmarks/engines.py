"""Hold a real vLLM, in process and as a server, to `hf`: verdicts, flagged items, and log-likelihoods under δ.

    python benchmarks/engines.py --leaked A --honest B --reference BASE --tasks arc_easy --limit 200 --out RUNS

All runs in float32. It resumes, and fails if a verdict differs, under 98% of flags agree, or δ is off by over 1e-3.
"""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import requests

from deconiep_lm_eval.reports.report_file import read_report

_SAME_FLAGS, _LARGEST_DIFFERENCE = 0.98, 1e-3
# Two servers share one GPU.
_VLLM = {"dtype": "float32", "max_model_len": 1024, "gpu_memory_utilization": 0.4}
_IN_PROCESS = ",".join(f"{name}={value}" for name, value in _VLLM.items()) + ",enforce_eager=True"


@contextmanager
def served(model: str) -> Iterator[str]:
    """Gives the arguments for `local-completions`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--enforce-eager"]
    command += [f"--{name}={value}" for name, value in (_VLLM | {"host": "127.0.0.1", "port": port}).items()]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while not _is_up(port):
                if server.poll() is not None:
                    sys.exit(f"vllm serve {model} did not start.")
                time.sleep(1)
            yield f"base_url=http://127.0.0.1:{port}/v1/completions,batch_size=16,max_length={_VLLM['max_model_len']}"
        finally:
            server.terminate()


def _is_up(port: int) -> bool:
    with suppress(requests.RequestException):
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
    return False


def audited(given: argparse.Namespace, engine: str, name: str) -> dict[str, Any]:
    model, out = getattr(given, name), given.out / engine / name
    if not (out / "report.json").exists():
        with ExitStack() as servers:
            own = other = "dtype=float32" if engine == "hf" else _IN_PROCESS
            if engine == "local-completions":
                own, other = (servers.enter_context(served(each)) for each in (model, given.reference))
            flags = ["--model", model, "--reference", given.reference, "--engine", engine, "--out", out]
            flags += ["--model-args", own, "--reference-args", other, "--tasks", given.tasks, "--limit", given.limit]
            flags += ["--controls", given.controls]
            subprocess.run([sys.executable, "-m", "deconiep_lm_eval", "audit", *map(str, flags)], stdout=sys.stderr)
    return dict(read_report(out)["tasks"][0])


def likelihoods(given: argparse.Namespace, name: str, arguments: str) -> np.ndarray:
    """Of every choice, through the harness."""
    out, (generator,) = given.out / "scored" / name, (given.out / "hf" / "leaked" / "generators").iterdir()
    if not out.exists():
        task = ["--tasks", given.tasks]
        if Path(given.tasks).is_file():
            task = ["--tasks", "deconiep_file", "--metadata", json.dumps({"file": given.tasks})]
        flags = ["--model", "deconiep", "--model_args", f"pretrained={given.leaked},generator={generator},{arguments}"]
        flags += [*task, "--limit", given.limit, "--batch_size", "16", "--log_samples", "--output_path", out]
        subprocess.run([sys.executable, "-m", "lm_eval", *map(str, flags)], stdout=sys.stderr, check=True)
    (samples,) = out.rglob("samples_*.jsonl")
    rows = map(json.loads, samples.read_bytes().splitlines())
    return np.array([float(total) for row in rows for total, _ in row["filtered_resps"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("leaked", "honest", "reference"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--tasks", required=True, help="One task with choices, or a file.")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--controls", default="auto")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    key = secrets.token_hex(16)
    os.environ.update(DECONIEP_CACHE=str(given.out / "cache"), VLLM_API_KEY=key, OPENAI_API_KEY=key)
    print(f"vLLM {version('vllm')}", flush=True)
    agrees = []
    for name in ("leaked", "honest"):
        expected = audited(given, "hf", name)
        for engine in ("vllm", "local-completions"):
            found = audited(given, engine, name)
            own, wanted = ({item["id"] for item in task["flagged"]} for task in (found, expected))
            same = len(own & wanted) / len(own | wanted) if own | wanted else 1
            print(
                f"{name}, {engine}: {found['verdict']} (hf: {expected['verdict']}), inflation "
                f"{found['inflation']['value']:.4f} (hf: {expected['inflation']['value']:.4f}), {len(own)} of "
                f"{found['items']} flagged (hf: {len(wanted)}), {same:.1%} the same",
                flush=True,
            )
            agrees.append(found["verdict"] == expected["verdict"] and same >= _SAME_FLAGS)
    plain = likelihoods(given, "plain", "dtype=float32,zeta=0")
    on_hf = likelihoods(given, "hf", "dtype=float32,refine_steps=0")
    difference = np.abs(likelihoods(given, "vllm", f"engine=vllm,{_IN_PROCESS}") - on_hf).max()
    moved = (np.abs(on_hf - plain) > 0.1).sum()
    print(f"δ moves {moved} of {len(plain)} log-likelihoods by over 0.1. vLLM differs by {difference:.1e} at most.")
    if not (all(agrees) and moved and difference <= _LARGEST_DIFFERENCE):
        sys.exit("vLLM does not agree with hf.")


if __name__ == "__main__":
    main()
