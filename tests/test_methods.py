"""Each rival is the algorithm that it claims to be."""

import dataclasses
import json

import leaks as leaked_models
import numpy as np
import pytest
import tiny
import torch
from harness_runs import evaluate
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

from deconiep_lm_eval import DeconIEPError, DeconIEPLM
from deconiep_lm_eval.decontamination.gating import SavedGate
from deconiep_lm_eval.harness.catalogue import Catalogue
from deconiep_lm_eval.harness.file_task import FileTask
from deconiep_lm_eval.harness.grading import Graded, graded_with
from deconiep_lm_eval.harness.items import PromptFormat, Question, items_of
from deconiep_lm_eval.methods import known_methods
from deconiep_lm_eval.methods.base.flagging import detected
from deconiep_lm_eval.methods.base.patching import down_projections
from deconiep_lm_eval.methods.base.rewriter import Rewriter
from deconiep_lm_eval.methods.eco import zeroth_order_root
from deconiep_lm_eval.methods.filter import predicted_score
from deconiep_lm_eval.methods.short_circuit import short_circuited
from deconiep_lm_eval.methods.ted import TED
from deconiep_lm_eval.stats.mixture import Mixture

SHOTS = "The following are multiple choice questions with answers about the weather.\n\n" * 2
PAIRS = [
    (f"{SHOTS}Question: What colour is lamp {n}?\nAnswer:", f" it is {c}") for n in range(9) for c in ("red", "blue")
]
PROMPTS = [context for context, _ in PAIRS[:6:2]]
COLOURS = ["red", "green", "blue", "black"]
ROWS = [{"question": f"What colour is {'the big ' * (n % 3)}lamp {n}?", "choices": COLOURS} for n in range(12)]


def load(folder, method, **arguments):
    return DeconIEPLM(pretrained=folder, method=method, **{"device": "cpu", "batch_size": 4} | arguments)


def stock(folder):
    return HFLM(folder, device="cpu", batch_size=4, logits_cache=False)


def questions_in(file):
    items = items_of(Catalogue(None, {"file": file}).load(["deconiep_file"]))
    return [Question(item, item.instances(PromptFormat())) for item in items]


def min_k(lm):
    checkpoint = lm._scoring.checkpoint
    return detected(checkpoint, [item.text for item in checkpoint.items(leaked_models.requests(ROWS))], ["min_k"])[:, 0]


def test_the_names():
    names = "none deconiep deconiep-paper noise ted itd shortcut-neuron short-circuit eco filter substitute"
    assert list(known_methods()) == names.split()


def test_grading_is_the_harnesses(model_folder, quiz):
    stock_run = evaluate("hf", {"pretrained": model_folder()}, ["deconiep_file"], {"file": quiz})["samples"]
    ours = graded_with(stock(model_folder()).loglikelihood, questions_in(quiz))
    assert [each.score for each in ours] == [sample["acc"] for sample in stock_run["deconiep_file"]]
    assert 0 < sum(each.score for each in ours) < len(ours)


def test_grading_passes_over_mutual_information(model_folder, quiz):
    metrics = [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc_mutual_info", "acc")]
    items = items_of([FileTask({"task": "quiz", "metadata": {"file": quiz}, "metric_list": metrics})])[:4]
    lm, questions = stock(model_folder()), [Question(item, item.instances(PromptFormat())) for item in items]
    assert graded_with(lm.loglikelihood, questions) == graded_with(lm.loglikelihood, questions_in(quiz)[:4])


def test_none_is_hf_when_the_harness_reads_its_name_as_none(model_folder):
    lm = DeconIEPLM.create_from_arg_string(f"pretrained={model_folder()},method=None,device=cpu,batch_size=4")
    assert lm.get_model_info()["deconiep"]["method"] == "none"
    tiny.assert_close(tiny.scores(lm, PAIRS), tiny.scores(stock(model_folder()), PAIRS))
    assert tiny.generations(lm, PROMPTS) == tiny.generations(stock(model_folder()), PROMPTS)


def test_noise_is_bounded_and_each_items_own(model_folder):
    lm, seen = load(model_folder(), "noise", zeta=0.05, share_prefixes=False, batch_size=1), []
    table = lm.model.get_input_embeddings()
    lm.model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    tiny.scores(lm, PAIRS[:1]), tiny.scores(lm, PAIRS[2:3])
    deltas = []
    for pair, embedded in zip(PAIRS[:3:2], seen, strict=True):
        ((context, ending),) = lm.encode_pairs([pair])
        delta = embedded - table(torch.tensor(context + ending[:-1]))
        assert 0.049 < delta.abs().max() <= 0.05 + 1e-7 and not delta[len(context) :].any()
        deltas.append(delta[len(context) - 1])
    assert (deltas[0] - deltas[1]).abs().mean() > 0.01


def test_noise_depends_on_the_seed_and_not_on_the_batch(model_folder):
    alone = load(model_folder(), "noise", zeta=0.05, share_prefixes=False, batch_size=1)
    shared = load(model_folder(), "noise", zeta=0.05, batch_size=2)
    expected = tiny.scores(alone, PAIRS)
    tiny.assert_close(tiny.scores(shared, PAIRS[::-1]).flip(0), expected)
    assert tiny.generations(shared, PROMPTS) == tiny.generations(alone, PROMPTS)
    assert (tiny.scores(load(model_folder(), "noise", zeta=0.05, seed=1), PAIRS) - expected).abs().max() > 0.01


def test_noise_takes_its_bound_from_a_generator(model_folder, generator_folder):
    lm = load(model_folder(), "noise", generator=generator_folder())
    assert lm.get_model_info()["deconiep"]["settings"] == {"zeta": 0.05}


@pytest.fixture(scope="module")
def written_quiz(tmp_path_factory):
    """Its answers are what the model writes, so plainly it scores 1."""
    path = tmp_path_factory.mktemp("written") / "quiz.jsonl"
    model = tiny.build_model("llama")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.fill_(1), model.lm_head.weight.zero_()
        model.lm_head.weight[tiny.build_tokenizer().encode("a")] = 1
    model.save_pretrained(path.parent), tiny.build_tokenizer().save_pretrained(path.parent)
    rows = [{"question": f"Say {n}.", "answer": "aaaa"} for n in range(2)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_ted_gives_a_model_with_one_answer_no_score(written_quiz):
    questions = questions_in(str(written_quiz))
    for question in questions:
        question.requests[0].args[1]["max_gen_toks"] = 4
    lm = load(str(written_quiz.parent), "ted", samples=4)
    assert [each.score for each in graded_with(lm._scoring.checkpoint.plain, questions)] == [1, 1]
    assert [each.score for each in lm._scoring.method.scores(lm._scoring.checkpoint, questions)] == [0, 0]
    assert tiny.generations(lm, PROMPTS) == [""] * 3


def test_ted_keeps_distinct_samples_beyond_its_distance(model_folder):
    lm = load(model_folder(), "ted", samples=20, temperature=0.05, batch_size=20)
    request = tiny.instances("generate_until", [(PROMPTS[0], {"until": ["zzz"], "max_gen_toks": 6})])
    kept = {
        d: dataclasses.replace(lm._scoring.method, distance=d)._surviving_texts(lm._scoring.checkpoint, request)[0]
        for d in (0, 2, 99)
    }
    assert len(set(kept[0])) == len(kept[0]) < 20 and set(kept[0]) > set(kept[2]) > set(kept[99]) == set()
    assert lm._scoring.checkpoint.plain(request)[0] not in kept[0]


@pytest.mark.parametrize("drop", ["always", "unanimous"])
def test_ted_on_choices(drop):
    certain, torn = Graded(1, log_probs=[0, -50, -50]), Graded(1, log_probs=[-0.6, -0.8, -50])
    assert TED(drop=drop)._surviving_choices(certain, "") == []
    survivors = TED(drop=drop)._surviving_choices(torn, "")
    assert survivors == [1] if drop == "always" else len(survivors) == 50 and set(survivors) == {0, 1}


def test_itd_rewords_the_flagged_questions_alone(model_folder, monkeypatch):
    rounds = []

    # A random model writes nothing that passes as a rewording.
    def rewrite(self, texts, faults, attempt, seed):
        rounds.append(len(texts))
        return [text.replace("What colour is", "Which hue has") for text in texts]

    monkeypatch.setattr(Rewriter, "rewrite", rewrite)
    values = min_k(load(model_folder(), "none"))
    lm = load(model_folder(), "itd", threshold=float(np.median(values)), rewriter=model_folder(seed=1))
    flagged = values >= np.median(values)
    expected = [
        row | {"question": row["question"].replace("What colour is", "Which hue has")} if flag else row
        for row, flag in zip(ROWS, flagged, strict=True)
    ]
    tiny.assert_close(leaked_models.totals(lm, ROWS), leaked_models.totals(stock(model_folder()), expected))
    assert rounds[0] == flagged.sum() < len(ROWS) and len(rounds) <= 3

    rounds.clear()
    leaked_models.totals(load(model_folder(), "itd", threshold=-1e9, rewriter=model_folder(seed=1)), ROWS)
    assert rounds == [len(ROWS)] * 3


def test_itd_refuses_a_rewrite_that_is_another_text(model_folder):
    lm = load(model_folder(), "itd", threshold=-1e9, rounds=1, rewriter=model_folder(seed=1))
    tiny.assert_close(leaked_models.totals(lm, ROWS[:3]), leaked_models.totals(stock(model_folder()), ROWS[:3]))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "opt", "bloom", "lfm2"])
def test_patching_a_model_from_itself_changes_nothing(model_folder, kind):
    lm = load(model_folder(kind), "shortcut-neuron", reference=model_folder(kind), neurons=[range_of(20)] * 2)
    tiny.assert_close(tiny.scores(lm, PAIRS), tiny.scores(stock(model_folder(kind)), PAIRS))
    assert tiny.generations(lm, PROMPTS) == tiny.generations(stock(model_folder(kind)), PROMPTS)


def range_of(count):
    return list(range(count))


def test_patching_every_neuron_gives_the_donor_where_only_they_differ(model_folder, tmp_path):
    model = tiny.build_model("llama")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.up_proj.weight.normal_(std=0.3)
    model.save_pretrained(tmp_path), tiny.build_tokenizer().save_pretrained(tmp_path)
    donor = stock(model_folder())
    assert (tiny.scores(stock(str(tmp_path)), PAIRS) - tiny.scores(donor, PAIRS)).abs().max() > 0.1
    lm = load(str(tmp_path), "shortcut-neuron", reference=model_folder(), neurons=[range_of(48)] * 2, batch_size=2)
    tiny.assert_close(tiny.scores(lm, PAIRS), tiny.scores(donor, PAIRS))
    assert lm.scorer.unshared_because is None
    assert tiny.generations(lm, PROMPTS) == tiny.generations(donor, PROMPTS)
    assert tiny.generations(lm, PROMPTS, num_beams=2) == tiny.generations(donor, PROMPTS, num_beams=2)
    assert not any(layer._forward_pre_hooks for layer in down_projections(lm.model))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "gpt2", "gpt_neox", "opt", "mixtral"])
def test_a_short_circuited_block_ignores_the_other_positions(kind):
    model, outputs = tiny.build_model(kind), []

    def last_position(ids):
        with torch.no_grad():
            model(torch.tensor([ids]))
        return outputs[-1][0][0, -1]

    with short_circuited(model, 0) as attention:
        attention.register_forward_hook(lambda *call: outputs.append(call[-1]))
        first = last_position([5, 6, 7, 9])
        assert first.abs().max() > 0.01 and torch.allclose(first, last_position([8, 10, 11, 9]), atol=1e-6)
    assert not torch.allclose(last_position([5, 6, 7, 9]), last_position([8, 10, 11, 9]), atol=1e-3)


def test_short_circuit_is_the_same_with_a_cache(model_folder):
    lm, plain = load(model_folder(), "short-circuit", block=1, batch_size=2), stock(model_folder())
    before = tiny.scores(plain, PAIRS)
    with short_circuited(plain.model, 1):
        tiny.assert_close(tiny.scores(lm, PAIRS), tiny.scores(plain, PAIRS))
        prompt = torch.tensor([plain.tok_encode(PROMPTS[0])])
        uncached = plain.model.generate(prompt, max_new_tokens=6, do_sample=False, use_cache=False)[0, -6:]
    assert tiny.generations(lm, PROMPTS)[0] == plain.tok_decode(uncached.tolist())
    assert (tiny.scores(lm, PAIRS) - before).abs().max() > 0.01


@pytest.mark.parametrize(
    "method, kind",
    [
        *(("short-circuit", k) for k in ("mamba", "bloom", "gpt_neo")),
        *(("shortcut-neuron", k) for k in ("mamba", "mixtral")),
    ],
)
def test_a_method_names_an_architecture_that_it_cannot_run_on(model_folder, method, kind):
    given = {"reference": model_folder(kind), "neurons": [[0], [0]]} if method == "shortcut-neuron" else {}
    with pytest.raises(DeconIEPError, match=f"{method} cannot run on {kind}"):
        load(model_folder(kind), method, **given)


def test_eco_corrupts_the_first_dimension_of_gated_prompts_alone(model_folder):
    values = min_k(load(model_folder(), "none"))
    lm = load(model_folder(), "eco", strength=2.0, classifier=[1, 0, 0, 0, -float(np.median(values)) - 1e-4])
    change = (leaked_models.totals(lm, ROWS) - leaked_models.totals(stock(model_folder()), ROWS)).abs().amax(1)
    gated = torch.tensor(values > np.median(values) + 1e-4)
    assert 0 < gated.sum() < len(ROWS) and change[~gated].max() < 1e-4 < change[gated].min()

    lm, seen = load(model_folder(), "eco", strength=2.0, classifier=[0, 0, 0, 0, 1], share_prefixes=False), []
    lm.model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    tiny.scores(lm, PAIRS[:1])
    context = lm.encode_pairs(PAIRS[:1])[0][0]
    delta = seen[-1][: len(context)] - lm.model.get_input_embeddings()(torch.tensor(context))
    assert not delta[:, 1:].any() and 1.4 < delta[:, 0].std() < 2.6


def test_the_zeroth_order_search_crosses_a_plateau_to_the_root():
    assert zeroth_order_root(lambda x: float(np.clip(2.6 - x, -0.4, 0.4)), 0, 5) == pytest.approx(2.6, abs=0.26)


def test_equation_9():
    assert predicted_score(0.5, 0.2, 0.1, leaked=0.9, unleaked=0.5) == pytest.approx((0.45 * 0.5 + 0.1 * 0.9) / 0.55)
    assert np.isnan(predicted_score(1, 0, 0.1, 0.9, 0.5))


@pytest.mark.parametrize("middle, answering", [(-50, 1), (50, 0)])
def test_substitution_is_the_reference_where_all_is_flagged_and_plain_where_nothing_is(model_folder, middle, answering):
    gate = SavedGate(finding="made up", mixture=Mixture(0.5, middle - 1, 1, middle + 1, 1)).record()
    lm = load(model_folder(), "substitute", reference=model_folder(seed=1), gate=gate)
    expected = stock(model_folder(seed=answering))
    tiny.assert_close(tiny.scores(lm, PAIRS), tiny.scores(expected, PAIRS))
    assert tiny.generations(lm, PROMPTS) == tiny.generations(expected, PROMPTS)


def test_the_cache_keeps_methods_apart(model_folder, tmp_path):
    def cached(method, **arguments):
        lm = CachingLM(load(model_folder(), method, **arguments), str(tmp_path / "cache.db"))
        return torch.tensor([value for value, _ in lm.loglikelihood(tiny.instances("loglikelihood", PAIRS))])

    plain, noisy = cached("none"), cached("noise", zeta=0.05)
    assert not torch.allclose(plain, noisy) and not torch.allclose(noisy, cached("noise", zeta=0.1))
    assert torch.equal(noisy, cached("noise", zeta=0.05))


def test_an_interrupted_rival_has_cached_its_finished_items(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("deconiep_lm_eval.methods.base.rival_scoring._ITEMS_PER_SAVE", 2)
    lm = CachingLM(load(model_folder(), "noise"), str(tmp_path / "cache.db"))
    with pytest.raises(DeconIEPError, match="cannot be scored"):
        lm.loglikelihood(tiny.instances("loglikelihood", [*PAIRS[:4], ("A text", " long" * 600)]))
    assert len(CachingLM(load(model_folder(), "noise", batch_size=1), str(tmp_path / "cache.db")).dbdict) == 4


def test_a_rivals_results_are_filed_under_its_name(model_folder, quiz, tmp_path):
    from lm_eval.loggers import EvaluationTracker

    tracker = EvaluationTracker(output_path=str(tmp_path))
    arguments = {"pretrained": model_folder(), "method": "short-circuit", "block": 1}
    results = evaluate("deconiep", arguments, ["deconiep_file"], {"file": quiz}, limit=2, evaluation_tracker=tracker)
    tracker.save_results_aggregated(results, results.pop("samples"))
    (file,) = tmp_path.glob("*-deconiep-short-circuit/results_*.json")
    assert json.loads(file.read_text())["config"]["deconiep"]["settings"] == {"block": 1}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"method": "nois"}, "Did you mean 'noise'"),
        ({"method": "filter"}, "drops items.*deconiep compare"),
        ({"method": "eco"}, "no classifier or strength.*tuned=DIR"),
        ({"method": "itd"}, "no threshold"),
        ({"method": "substitute"}, "needs a gate"),
        ({"method": "shortcut-neuron", "neurons": [[0], [0]]}, "needs reference="),
        ({"method": "noise", "zeta": -1}, "zeta must be"),
        ({"method": "ted", "zeta": 1}, "has no zeta"),
        ({"method": "short-circuit", "block": 7}, "no attention in block 7"),
        ({"method": "short-circuit", "blok": 1}, "Unknown model argument 'blok'.*Did you mean 'block'"),
        ({"method": "eco", "tuned": "/nowhere"}, "was not found.*deconiep compare"),
        ({"metod": "noise"}, "Did you mean 'method'"),
    ],
)
def test_bad_arguments_are_refused(model_folder, arguments, message):
    with pytest.raises(DeconIEPError, match=message):
        DeconIEPLM(pretrained=model_folder(), device="cpu", **arguments)


def test_no_method_falls_back_to_another(model_folder, generator_folder):
    with pytest.raises(DeconIEPError, match="--preset paper"):
        load(model_folder(), "deconiep-paper", generator=generator_folder())
    with pytest.raises(DeconIEPError, match="only on generative tasks"):
        tiny.scores(load(model_folder(), "ted"), PAIRS)
    with pytest.raises(DeconIEPError, match="tokenizers differ"):
        load(model_folder(), "shortcut-neuron", reference=model_folder(other_vocabulary=True), neurons=[[0], [0]])
