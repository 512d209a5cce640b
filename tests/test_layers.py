"""Each package uses only those below it, in the order of the architecture page's table."""

import ast
import re
import sys
from collections import Counter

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


def loaded_by(script):
    return set(run(sys.executable, "-c", f"import sys\n{script}\nprint(*sys.modules)").split())


def test_the_statistics_and_the_reports_load_no_model_library():
    files = [file for part in ("stats", "reports") for file in (ROOT / PACKAGE / part).glob("[a-z]*.py")]
    script = "import " + ", ".join(f"{PACKAGE}.{file.parent.name}.{file.stem}" for file in files)
    assert not {"torch", "transformers", "lm_eval"} & loaded_by(script)


@pytest.mark.slow
def test_an_audit_imports_none_of_the_research_or_the_rivals(leaks, tmp_path):
    words = ["audit", "--model", leaks.model("whole"), "--reference", leaks.model("base"), "--tasks", leaks.file]
    words += ["--limit", "60", "--out", str(tmp_path)]
    loaded = loaded_by(f"from {PACKAGE}.cli.main import run\nassert run({words!r}) == 1")
    assert f"{PACKAGE}.decontamination.corrector" in loaded
    assert not {f"{PACKAGE}.research", f"{PACKAGE}.methods"} & loaded


def trees(root):
    return {file: ast.parse(file.read_text()) for file in root.rglob("*.py")}


def test_no_two_classes_share_a_name():
    nodes = (node for tree in trees(ROOT / PACKAGE).values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def borrowed_private_names(root):
    """Those that one module defines, and another imports or takes as an attribute without defining it."""
    defined, used = {}, {}
    for file, tree in trees(root).items():
        defined[file], used[file] = set(), set()
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[file].add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[file].add(node.id)
            elif isinstance(node, ast.Attribute):
                is_set_on_self = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
                (defined if is_set_on_self else used)[file].add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                used[file].update(alias.name for alias in node.names)
    private = {name for names in defined.values() for name in names if re.match(r"_[^_]", name)}
    return sorted((file.name, name) for file in used for name in used[file] & private - defined[file])


def test_no_module_reaches_into_anothers_private_names():
    # That one is a method of the harness's `vllm`, which only shares its name with one of ours.
    assert set(borrowed_private_names(ROOT / PACKAGE)) == {("vllm_engine.py", "_model_generate")}


@pytest.mark.parametrize("source", ["from a import _hidden", "def f(x):\n    x._hidden = 1", "import a\na._hidden()"])
def test_the_check_finds_a_borrowed_name(tmp_path, source):
    (tmp_path / "a.py").write_text("def _hidden(): pass")
    (tmp_path / "b.py").write_text(source)
    assert borrowed_private_names(tmp_path) == [("b.py", "_hidden")]
