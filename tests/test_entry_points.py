"""What a harness that discovers plugins would find."""

import sys
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from harness_runs import ROOT, run


def yaml_files(folder):
    return {file.relative_to(folder) for file in Path(folder).rglob("*.yaml")}


@pytest.fixture(params=["wheel", "this install"])
def installed(request, tmp_path):
    if request.param != "wheel":
        return distribution("deconiep-lm-eval")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path)
    return Distribution.at(*tmp_path.glob("*.dist-info"))


def test_the_tasks_entry_point_is_a_package_of_our_tasks_alone(installed):
    (entry,) = installed.entry_points.select(group="lm_eval.tasks")
    script = f"import {entry.module} as tasks; print(tasks.__file__)"
    folder = Path(run(sys.executable, "-ESB", "-c", script, cwd=installed.locate_file("")).strip()).parent
    assert [file.name for file in folder.glob("*.py")] == ["__init__.py"], "After a change, run `make setup`."
    assert yaml_files(folder) == yaml_files(ROOT / "tasks")
