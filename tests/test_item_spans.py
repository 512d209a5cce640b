"""What is read of an item: its own text, and its answer as the model wrote it."""

import math

import pytest
import tiny
import torch
import transformers
from lm_eval.api.instance import Instance
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from deconiep_lm_eval.backends.engine import Engine
from deconiep_lm_eval.backends.engines import open_model
from deconiep_lm_eval.backends.hf_engine import HFEngine
from deconiep_lm_eval.decontamination.familiarity import Familiarity
from deconiep_lm_eval.harness.item_spans import Locator, Template
from deconiep_lm_eval.harness.item_text import items_in
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood

MARKUP = ("[INST] ", " [/INST]")
SHOT = {"title": "Doors", "passage": "The door is shut.\n\nNobody has the key to it.", "question": "Who has the key?"}
DOC = {"title": "Lamps", "passage": "A lamp stands here.\n\nIt was lit at seven.", "question": "Who has the lamp?"}
DOC |= {"id": 7, "answer": "yes", "notes": "The door is shut, says the solution."}


def asked(doc):
    return "{title}\n\n{passage}\n\nRead all of the above, and then reply.\nQuestion: {question}\nAnswer:".format(**doc)


def item_of(pairs, doc, templates=()):
    requests = [Instance("loglikelihood", doc, pair, n, ("task", 0, 1)) for n, pair in enumerate(pairs)]
    return items_in("loglikelihood", requests, Locator(templates, []))[0].text


@pytest.mark.parametrize("known", [True, False], ids=["known", "unknown"])
@pytest.mark.parametrize("shots", [0, 2])
@pytest.mark.parametrize("markup", [("", ""), MARKUP], ids=["plain", "chat"])
def test_all_of_the_documents_text_is_read_and_nothing_else(known, shots, markup):
    def prompt(doc):
        return f"{markup[0]}{asked(SHOT)}{markup[1]} yes\n\n" * shots + markup[0] + asked(doc) + markup[1]

    others = [SHOT, DOC | {"title": "Walls", "question": "And why?"}]
    templates = [Template.shared_by([*map(asked, others)], [*map(prompt, others)], "\n\n")] * known
    item = item_of([(prompt(DOC), " yes"), (prompt(DOC), " no")], DOC, templates)
    assert [part.strip() for part in item.questions[0].parts] == [f"Lamps\n\n{DOC['passage']}", DOC["question"]]
    assert item.prompt[item.start :] == markup[0] + asked(DOC) + markup[1]


def test_a_long_passage_is_read_whole():
    doc = {"text": " ".join(f"word{n}" for n in range(900))}
    assert item_of([(doc["text"] + "\nAnswer:", " yes")], doc).question == doc["text"]


def test_the_full_stop_after_a_blank_is_no_text_of_its_own():
    doc = {"question": "Pruning the branches of a tree helps _."}
    item = item_of([(f"These are about trees.\n\nQ: {doc['question']}\nA:", " yes")], doc)
    assert item.questions[0].parts == [" " + doc["question"]]


def test_choices_that_are_prompts_are_each_read_with_their_ending():
    doc = {"sentence": "Ann beat Bea, so _ was glad.", "option1": "Ann", "option2": "Bea"}
    item = item_of(
        [(f"Cat met Dan, so Dan was late.\n\nAnn beat Bea, so {n}", " was glad.") for n in ("Ann", "Bea")], doc
    )
    assert ["".join(own.parts) for own in item.questions] == [f"Ann beat Bea, so {n} was glad." for n in ("Ann", "Bea")]


def test_requests_for_mutual_information_are_no_item():
    pairs = [(context, choice) for context in ("Who has the lamp?", "") for choice in (" Ann", " Bea")]
    requests = [Instance("loglikelihood", DOC, pair, n, ("task", 0, 1)) for n, pair in enumerate(pairs)]
    assert [len(item.text.questions) for item in items_in("loglikelihood", requests, Locator([], []))] == [1, 0]


def test_only_the_tokens_of_the_documents_text_are_scored(model_folder):
    model, item = open_model("", {"pretrained": model_folder(bos=True)}, None), item_of([(asked(DOC), " yes")], DOC)
    (reading,), own = model.score([item]), item.questions[0]
    pieces = [(own.text[:start], own.text[start:end]) for start, end in own.spans]
    lm = model.lm
    requests = [((a, b), lm.tok_encode(a), lm.tok_encode(a + b)[len(lm.tok_encode(a)) :]) for a, b in pieces]
    assert reading.question.tokens == sum(len(tokens) for *_, tokens in requests)
    assert reading.question.total == pytest.approx(
        sum(total for total, _ in lm._loglikelihood_tokens(requests)), abs=1e-3
    )


@pytest.fixture
def reciter(tmp_path):
    """A model with a SentencePiece tokenizer, which after each token writes the next of a fixed text."""
    text = ["?", "▁so", "▁then", "</think>", "\n", "▁red", "▁lamp", "</s>"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<unk>", "▁a", "▁", "red", *text]], 0))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Metaspace(prepend_scheme="first"),
        decoders.Metaspace(prepend_scheme="first"),
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", additional_special_tokens=["</think>"]
    )
    ids, model = (
        tokenizer.convert_tokens_to_ids(text),
        tiny.build_model("llama", vocab_size=32, eos_token_id=tokenizer.eos_token_id),
    )
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(32)), model.lm_head.weight.zero_()
        model.lm_head.weight[ids[1:], ids[:-1]] = 5
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)

    def drafted(prompt, **arguments):
        model = open_model("", {"pretrained": str(tmp_path), **arguments}, None)
        request = Instance("generate_until", {}, (prompt, {"until": ["zzz"], "max_gen_toks": 12}), 0)
        ((*_, item),) = items_in("generate_until", [request], model.locator())
        item = item.with_draft(*model.drafts([request.args]))
        return item, model.score([item])[0].answers[0]

    drafted.think_end = ids[3]
    return drafted


def test_a_draft_keeps_its_leading_space_and_the_tokens_that_were_written(reciter):
    item, answer = reciter("a red\n")
    assert item.answers == [" red lamp"] and (answer.tokens, answer.greedy) == (2, True)


@pytest.mark.parametrize("by_id", [True, False])
def test_a_draft_is_the_answer_and_not_the_reasoning(reciter, by_id):
    item, answer = reciter("a lamp?", think_end_token=reciter.think_end if by_id else "</think>")
    assert (item.reasoning, item.answers) == (" so then</think>\n", [" red lamp"])
    assert (answer.tokens, answer.greedy) == (2, True)


def test_words_that_every_document_ends_with_do_not_pull_in_a_shot():
    ending = " Is the argument above valid, given all of its stated premises?"
    docs = [{"input": f"{start} birds are fish.{ending}"} for start in ("All grey", "No small")]
    prompts = [f"Q: Some cats are dogs.{ending}\nA: Think.\n\nQ: {doc['input']}\nA: Now" for doc in docs]
    template = Template.shared_by([f"Q: {doc['input']}\nA: Now" for doc in docs], prompts, "\n\n")
    assert item_of([(prompts[0], " yes")], docs[0], [template]).question == " All grey"


def test_a_shot_that_ends_as_the_item_does_is_not_its_text():
    ending = " was glad to have come all that way for the match."
    doc = {"sentence": f"Ann beat Bea, so _{ending}", "option1": "Ann", "option2": "Bea"}
    item = item_of([(f"Cat met Dan, so Dan{ending}\n\nAnn beat Bea, so {n}", ending) for n in ("Ann", "Bea")], doc)
    assert "".join(item.questions[0].parts) == f"Ann beat Bea, so Ann{ending}"


def test_a_description_that_runs_on_into_the_item_is_not_its_text():
    prompts = [f"Name a town like the one below.Q: Which is like the {one}?\nA:" for one in ("one by the sea", "next")]
    template = Template.shared_by([prompt.partition(".")[2] for prompt in prompts], prompts, "\n\n")
    item = item_of([(prompts[0], " Hull")], {"input": "Which is like the one by the sea?"}, [template])
    assert item.question.strip() == "one by the sea?"


def test_a_short_title_is_read_though_the_question_repeats_it():
    doc = {"title": "Old lamps", "passage": "Burn oil, and do so slowly.", "question": "Why do old lamps burn oil?"}
    assert item_of([(asked(doc), " yes")], doc).question.startswith("Old lamps")


def test_an_item_may_hold_the_words_that_end_its_template():
    doc = {"question": "Which lamp is lit at seven?\nAnswer: the red one\n\nIs that answer right?"}
    template = Template("Question:", "\nAnswer:", "\n\n")
    for shots in ("", "Question: Is the door shut?\nAnswer: no\n\n"):
        item = item_of([(f"{shots}Question: {doc['question']}\nAnswer:", " yes")], doc, [template])
        assert item.question.strip() == doc["question"]


def test_a_long_rubric_does_not_displace_the_question():
    doc, rubric = {"question": "Which river flows through Basel?"}, "Read with care, and then pick one. " * 20
    assert item_of([(f"{doc['question']}\n\n{rubric}\nAnswer:", " Rhine")], doc).question == doc["question"]


@pytest.mark.parametrize("engine", [HFEngine, Engine])
def test_the_last_paragraph_is_also_read_alone(model_folder, engine):
    model, item = open_model("", {"pretrained": model_folder()}, None), item_of([(asked(DOC), " yes")], DOC)
    (reading,) = engine.score(model.engine, [item])
    before = asked(DOC).partition(" " + DOC["question"])[0]
    ((total, _),) = model.engine.respond("loglikelihood", [Instance("", {}, (before, " " + DOC["question"]), 0)])
    assert reading.closings[0].total == pytest.approx(total, abs=1e-3) and reading.question.total < total - 10


def test_a_new_passage_does_not_drown_a_question_that_leaked():
    checkpoint, reference = (
        ItemLikelihoods([Likelihood(-300 - loss, False, 110, -3)], [], [Likelihood(-loss, False, 10, -3)])
        for loss in (2, 30)
    )
    assert Familiarity.of(checkpoint, reference).prompt == pytest.approx(math.log((4 + 30) / (4 + 2)))


def test_a_long_question_does_not_overflow_in_float16(model_folder):
    model = open_model("", {"pretrained": model_folder(), "dtype": "float16"}, None)
    with torch.no_grad():
        model.lm.model.lm_head.weight.mul_(20000)
    doc = {"text": "The door is shut and nobody has the key to it. " * 4}
    (reading,) = model.score([item_of([(doc["text"] + "\nAnswer:", " yes")], doc)])
    assert -math.inf < reading.question.total < -torch.finfo(torch.float16).max
