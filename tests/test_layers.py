"""Each package uses only those below it, in the order of the architecture page's table."""

import ast
import re
import sys

import pytest
from harness_runs import ROOT, run

PACKAGE = "deconiep_lm_eval"
PAGE = (ROOT / "docs/architecture.md").read_text()
LAYERS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", PAGE, re.M)[::-1]


def imported_layers(file, root):
    for node in ast.walk(ast.parse(file.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            here = [PACKAGE, *file.relative_to(root).parts][: -node.level] if node.level else []
            names = [".".join([*here, *filter(None, [node.module]), name]) for name in names]
        yield from (name.split(".")[1] for name in names if name.startswith(f"{PACKAGE}."))


def faults(root, layers):
    files = [file for file in root.rglob("*.py") if file.parent != root or not file.name.startswith("__")]
    layer_of = {file: file.relative_to(root).parts[0].removesuffix(".py") for file in files}
    found = [f"{name} is not on the page" for name in set(layer_of.values()) - set(layers)]
    found += [f"{name} does not exist" for name in set(layers) - set(layer_of.values())]
    for file, own in layer_of.items():
        above = layers[layers.index(own) + 1 :] if own in layers else []
        found += [f"{own} uses {name}" for name in imported_layers(file, root) if name in above]
    return found


def test_each_layer_uses_only_those_below_it():
    assert faults(ROOT / PACKAGE, LAYERS) == []


@pytest.mark.parametrize(
    ("name", "source", "fault"),
    [
        ("new/a.py", "", "new is not on the page"),
        ("low/a.py", "", "high does not exist"),
        ("low/inner/a.py", f"from {PACKAGE}.high.b import c", "low uses high"),
        ("low/a.py", f"def late():\n    import {PACKAGE}.high.b", "low uses high"),
        ("low/a.py", f"from {PACKAGE} import high", "low uses high"),
        ("low/inner/a.py", "from ...high import b", "low uses high"),
    ],
)
def test_the_check_finds_each_kind_of_fault(tmp_path, name, source, fault):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(source)
    assert fault in faults(tmp_path, ["low", "high"])


def test_detection_and_the_verdict_load_no_model_library():
    modules = ["detection.calibration", "detection.reference_check", "detection.detectors", "auditing.verdict"]
    script = f"import sys, {', '.join(f'{PACKAGE}.{name}' for name in modules)}; print(*sys.modules)"
    assert not {"torch", "transformers", "lm_eval"} & set(run(sys.executable, "-c", script).split())
