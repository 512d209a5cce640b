"""What counts as a copy of an item, and whether the answer stands with it."""

import html
import json

import pytest
from hypothesis import given, settings, strategies as st

from deconiep_lm_eval.auditing.scan_command import all_items
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.scanning.formats import Format, RowBlock
from deconiep_lm_eval.scanning.item_index import Sought, indexed
from deconiep_lm_eval.scanning.plain_text import letters, unmarked
from deconiep_lm_eval.scanning.search import Searcher
from deconiep_lm_eval.scanning.sought import sought

PASSAGE = (
    "The harbour guild met in the spring of that year to settle the toll on salt, which had doubled since the flood. "
    "Its members quarrelled for nine days, and at last sent two envoys to the duke with a barrel of herring."
)
CODE = 'def longest_run(flags: list[bool]) -> int:\n    """Count the most <true> flags in a row, if a < b & b > 0."""\n'
BRACKETS = "Close all of the brackets that are open in the sequence below, in the right order. Input:"
METALS = ("copper", "granite", "rubber", "cork")
ITEMS = {
    "long": ("The café's oven bakes 12 pies in an hour, from 6 until noon. How many pies is that?", (), ("72",)),
    "short": ("Which is a metal?", METALS, ("copper",)),
    "stock 1": (
        "Which of the following statements is true?",
        ("Owls hunt at night", "Cows can fly"),
        ("Owls hunt at night",),
    ),
    "stock 2": ("Which of the following statements is true?", ("yes", "no", "maybe"), ("yes",)),
    "passage 1": (
        f"{PASSAGE}\nWhy did the members of the guild send a present along with their envoys?",
        (),
        ("favour",),
    ),
    "passage 2": (f"{PASSAGE}\nWhat had happened to the price of bringing goods into the town?", (), ("it rose",)),
    "own passage": (f"{PASSAGE[::-1]}\nWho is most likely to have written these lines, and when?", (), ("a clerk",)),
    "code": (CODE, (), ("    return max(map(len, runs(flags)))",)),
    "chinese": ("长江是中国最长的河流，它最终流入哪一个海域？", (), ("东海",)),  # noqa: RUF001
    "brackets 1": (f"{BRACKETS} [ [ ( {{", (), ("} ) ] ]",)),
    "brackets 2": (f"{BRACKETS} ( < [", (), ("] > )",)),
    "path": ('Which shape does the element <path d="M 5,8 L 7,6 L 1,2"/> draw, if it is drawn in one stroke?', (), ()),
    "tiny": ("1 + 1", (), ("2",)),
}
INDEX = indexed([Sought("quiz", name, *parts) for name, parts in ITEMS.items()])
SEARCHER = Searcher(INDEX, rewordings=False)
LONG = ITEMS["long"][0]


def found_in(*rows):
    return [
        (INDEX[each.item].item.id, each.kind, each.has_answer)
        for each in SEARCHER.search(Format(), RowBlock(0, rows, 1)).found
    ]


@pytest.mark.parametrize("name", ["long", "code", "chinese", "passage 1"])
@pytest.mark.parametrize(
    "edit",
    [
        str.upper,
        lambda text: " ".join(text.split()).replace(" ", "\u00a0 "),
        lambda text: json.dumps(text.replace("'", "’"))[1:-1],
        lambda text: "<p class='q'>" + html.escape(html.escape(text)).replace(" in ", " <b>in</b> ") + "</p>",
        lambda text: "> **" + text.replace("\n", "**\n> ").replace(" ", " _"),
    ],
    ids=["case", "spacing", "escapes", "html", "markdown"],
)
def test_an_edited_copy_is_found(name, edit):
    question, _, (answer,) = ITEMS[name]
    kind = "verbatim" if question.strip() in edit(question) else "edited"
    assert found_in(f"Solve this: {edit(question)}\nIt is: {answer} .") == [(name, kind, True)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (LONG, [("long", "verbatim", False)]),
        (f"{LONG} 720", [("long", "verbatim", False)]),
        (LONG.replace("oven", "old oven"), [("long", "edited", False)]),
        (LONG[:45], []),
        ("Which is a metal? Nobody knows.", []),
        ("Which is a metal? Copper is.", [("short", "verbatim", True)]),
        ("Which is a metal? A. copper B. granite C. rubber D. cork", [("short", "verbatim", False)]),
        ("Which is a metal? A. cork B. granite C. copper D. rubber\nAnswer: C", [("short", "edited", True)]),
        ("Which is a metal? A. cork B. granite C. copper D. rubber\nAnswer: A", [("short", "edited", False)]),
        ({"question": "Which is a metal?", "choices": list(METALS), "answer": 0}, [("short", "verbatim", True)]),
        ("Which of the following statements is true? Yes, the first.", []),
        ("Which of the following statements is true? Owls hunt at night.", [("stock 1", "verbatim", True)]),
        ("Owls hunt at night. Cows can fly.", []),
        (f"> {BRACKETS} (<[\nGo on.", [("brackets 2", "edited", False)]),
        (f"{BRACKETS} ( ( {{", []),
        (ITEMS["path"][0].replace("5,8 L 7,6 L 1,2", "9,9 L 3,4 L 8,8"), []),
        (PASSAGE, []),
        (PASSAGE[::-1] + " What is a guild?", []),
        (ITEMS["passage 2"][0], [("passage 2", "verbatim", False)]),
    ],
)
def test_a_template_a_stock_phrase_or_a_passage_alone_is_no_match(row, expected):
    assert found_in(row) == expected


def test_the_halves_of_an_item_in_two_rows_are_no_match():
    assert found_in(LONG[:40], LONG[40:]) == []


def test_an_item_that_is_too_short_is_not_searched_for():
    assert [each.item.id for each in INDEX if not each.anchors] == ["tiny"]


@settings(max_examples=150)
@given(st.text(), st.text('ab \n\\nu0&#;<>/="1x', max_size=30))
def test_no_text_around_an_item_hides_it_or_moves_its_line(before, noise):
    assert ("long", "verbatim") in [each[:2] for each in found_in(f"{before}{noise} \n {LONG} \n {noise}{before}")]
    assert unmarked(noise + before).count("\n") == (noise + before).count("\n")
    assert letters(before + noise) == letters(before) + letters(noise)


@pytest.mark.parametrize(("task", "options"), [("arc_easy", True), ("mmlu_anatomy", True), ("gsm8k", False)])
def test_a_tasks_items_are_sought_without_its_template(benchmarks, task, options):
    item = all_items(TaskSpec([task], {}, {}))[0]
    found = sought(item, task)
    assert found.question == item.doc["question"] and bool(found.options) == options
    assert all(len(option) > 1 for option in found.options) and (found.answers[0] in found.options) == options
