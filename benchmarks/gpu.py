"""Every check that needs a GPU. Each runs whether or not the last one passed.

python benchmarks/gpu.py --out RUNS
"""

import argparse
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

HERE = Path(__file__).parent
BASE = "HuggingFaceTB/SmolLM2-1.7B"


def checks(out: Path) -> dict[str, list[object]]:
    speed = "--device cuda --dtype bfloat16 --random-8b --scale 10 --batch-sizes 8 32 64"
    models = ["--leaked", out / "leak" / "contaminated", "--honest", f"{BASE}-Instruct", "--reference", BASE]
    return {
        "Tests": ["-m", "pytest", "--quiet", HERE.parent / "tests"],
        "Speed at an 8B shape": [HERE / "speed.py", *speed.split()],
        "A leak in bfloat16": [HERE / "memory.py", "--out", out, "--base", BASE, "--device", "cuda", "--items", 280],
        "vLLM": [HERE / "engines.py", *models, "--tasks", out / "quiz.csv", "--limit", 280, "--out", out / "engines"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out.resolve()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so nothing was checked. Check the driver, and that torch is built for CUDA.")
    outcomes = {}
    for name, words in checks(out).items():
        if name == "vLLM" and not find_spec("vllm"):
            outcomes[name] = "not run, since vLLM is not installed"
        else:
            outcomes[name] = "FAILED" if subprocess.run([sys.executable, *map(str, words)]).returncode else "passed"
    print(torch.cuda.get_device_name(), *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit("FAILED" in outcomes.values())


if __name__ == "__main__":
    main()
