"""The rule, on the stored readings of real checkpoints. docs/verdicts.md must say what it does there."""

import importlib

import pytest
from harness_runs import ROOT

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs/verdicts.md").read_text()


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks" / "verdicts")
    return importlib.import_module("judge")


def test_no_honest_case_is_accused_no_leak_passes_and_the_docs_have_the_counts(suite):
    found = [suite.counts(list(suite.judged(suite.cases_for(False), setting))) for setting in suite.SETTINGS]
    for name in found[0]:
        assert " | ".join([name, *("{} of {}".format(*own[name]) for own in found)]) in PAGE
    for own in found:
        assert own["Honest cases called `inflated`"][0] == own["Leaks of 0.05 or more that `pass`"][0] == 0


def test_resamples_of_the_honest_cases_are_seldom_inflated(suite):
    assert list(suite.resampled_verdicts(suite.cases_for(False), 252)).count("inflated") <= 2
