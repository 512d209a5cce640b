import pytest

from deconiep_lm_eval.harness.file_task import FileTask, match_answer

WORKED = "Each of 4 crates holds 300, so 4*300=<<4*300=1200>>1200.\n#### 1,200"


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        (WORKED, " 1200", True),
        (WORKED, "4 times 300.\nThat makes $1,200.00.", True),
        (WORKED, "Some working.\n#### 1200\nNext, 5 crates.\n#### 1500", True),
        (WORKED, "#### Step 1\nIt is \\boxed{1200} for 4 crates.", True),
        (WORKED, "4*300=1200, less one.\n#### 1199", False),
        (WORKED, "-1200", False),
        (WORKED, "", False),
        ("5-8=-3 #### -3", "It is −3.", True),
        ("It is even.\n#### yes", "Two divides it.\n#### Yes.", True),
        (r"Half: $\boxed{\frac{1}{2}}$.", r"So \boxed{\frac {1}{2}}", True),
        (r"Half: $\boxed{\frac{1}{2}}$.", r"So \boxed{\frac{1}{3}}", False),
        (r"So $\boxed{1}$.", r"So \boxed{1/2}", False),
        (r"So $\boxed{2}$.", r"So \boxed{1/2}", False),
        ("1200", "Not 7 but 1200", False),
    ],
)
def test_worked_answer_is_judged_by_its_result(answer, reply, right):
    assert match_answer({"answer": answer}, [reply]) == {"exact_match": float(right)}


def test_working_stays_the_target_and_has_room(tmp_path):
    (tmp_path / "q.csv").write_text(f'How many?,"{WORKED}"\n')
    task = FileTask({"task": "quiz", "metadata": {"file": tmp_path / "q.csv", "column_order": ["question", "answer"]}})
    assert task.doc_to_target(task.eval_docs[0]) == WORKED
    assert task.config.generation_kwargs["max_gen_toks"] >= 256
