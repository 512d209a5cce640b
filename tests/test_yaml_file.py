from datetime import date

import pytest

from deconiep_lm_eval import DeconIEPError
from deconiep_lm_eval.runtime.yaml_file import line_of, read_yaml


@pytest.fixture
def read(tmp_path):
    def call(text):
        (tmp_path / "config.yaml").write_text(text)
        return read_yaml(tmp_path / "config.yaml")

    return call


@pytest.mark.parametrize(
    ("written", "value"),
    [("off", False), ("yes", True), ("n", "n"), ("1e-3", "1e-3"), ("1.0e-3", 0.001), ("2026-01-31", date(2026, 1, 31))],
)
def test_bare_values_mean_what_they_do_in_a_task_file(read, written, value):
    values, _ = read(f"key: [{written}]")
    assert values == {"key": [value]}
    assert (type(values), type(values["key"]), type(values["key"][0])) == (dict, list, type(value))


def test_line_is_that_of_the_value_or_of_the_nearest_that_holds_it(read):
    _, document = read("# a suite\nTasks:\n- a\n- task: b\n\n  num-fewshot: 5\n- {}")
    assert line_of(document, "tasks", 1, "num_fewshot") == 6
    assert line_of(document, "tasks", 0, "task") == 3
    assert line_of(document, "tasks", 2, "task") == 7
    assert line_of(document, "defaults") == 2


@pytest.mark.parametrize("text", ["top-k: hf_secret\ntop_k: 2", "a: &a {}\nb: {<<: *a, k: hf_secret, k: 2}"])
def test_repeated_key_is_refused_and_its_values_are_not_shown(read, text):
    with pytest.raises(DeconIEPError, match=r"line 2: .*stands twice") as refusal:
        read(text)
    assert "hf_secret" not in str(refusal.value)


def test_a_mapping_may_merge_twice(read):
    values, document = read("a: &a {x: 1, y: 0}\nb: &b {y: 2}\nc:\n  <<: *a\n  <<: *b\n  z: 3")
    assert values["c"] == {"x": 1, "y": 2, "z": 3} and line_of(document, "c", "z") == 6


@pytest.mark.parametrize("text", ["when: 2026-13-45", "%YAML 1.3\n---\na: 1"])
def test_a_value_that_cannot_be_built_names_the_file(read, text):
    with pytest.raises(DeconIEPError, match=r"config.yaml.*not valid YAML"):
        read(text)
