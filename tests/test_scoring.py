"""The shared path against the unshared one."""

import functools

import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st
from tiny import assert_close
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from deconiep_lm_eval.backends.perturbation import Perturbation
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.decontamination.refinement import same_choice, same_text
from deconiep_lm_eval.decontamination.steering import SteeredScores, Steering
from deconiep_lm_eval.decontamination.training.memory import checkpoint_layers

SHOTS = list(range(10, 60))


def scorers(model):
    perturbation = Perturbation(tiny.random_generator(32), 0.05)
    return Scorer(model, perturbation), Scorer(model, perturbation, share=False)


@functools.cache
def scorers_of(kind):
    return scorers(tiny.build_model(kind))


def answered(scorer, requests, batch_size=4):
    answers = {index: (each.total, each.greedy) for index, each in scorer.token_scores(requests, batch_size, None)}
    return torch.tensor([answers[index] for index in range(len(requests))], dtype=torch.float64)


def items(count, shots=SHOTS):
    return [Request.fitted([*shots, 60 + n, 7, 8], [c, 9], 500) for n in range(count) for c in (20, 21, 22)]


# Three tokens only, so that duplicates and prompts that begin other prompts are common.
few_tokens = st.integers(5, 7)
pairs = st.tuples(st.lists(few_tokens, max_size=14), st.lists(few_tokens, min_size=1, max_size=4), st.booleans())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gpt_neo"])
@settings(max_examples=25)
@given(st.lists(pairs, min_size=1, max_size=12), st.sampled_from([4, 9, 64]), st.sampled_from([3, 8, 256]))
def test_any_request_set_scores_as_unshared(kind, drawn, max_length, pass_tokens):
    shared, unshared = scorers_of(kind)
    shared.pass_tokens = pass_tokens
    requests = [
        Request.fitted([*SHOTS[:20] * long, *context] or [1], ending, max_length) for context, ending, long in drawn
    ]
    assert_close(answered(shared, requests), answered(unshared, requests, 1))
    assert kind == "gpt_neo" or shared.unshared_because is None


def test_each_distinct_token_is_computed_once():
    shared, _ = scorers(tiny.build_model("llama"))
    shared.pass_tokens, requests = 16, items(20)
    answered(shared, requests)  # The first call also checks the model.
    shared.forward.tokens_computed = 0
    answered(shared, requests)
    assert shared.forward.tokens_computed == len(SHOTS) + 20 * (3 + 3)


@pytest.mark.parametrize("share", [True, False])
def test_head_runs_only_at_scored_positions(share):
    scorer, positions = scorers(tiny.build_model("llama"))[not share], []
    answered(scorer, items(2))
    scorer.forward.model.lm_head.register_forward_hook(lambda _, __, out: positions.append(out.shape[:-1].numel()))
    answered(scorer, items(2))
    assert sum(positions) == (2 * (1 + 3) if share else 2 * 3 * 2)


def test_delta_is_computed_once_for_each_prompt_when_unshared():
    (_, unshared), prompts = scorers(tiny.build_model("llama")), []
    unshared.perturbation.generator.register_forward_hook(lambda _, args, __: prompts.append(len(args[0])))
    answered(unshared, items(5), batch_size=2)
    assert prompts == [len(SHOTS) + 3] * 5


def test_attention_is_no_wider_for_more_items():
    def widest(count):
        shared, widths = scorers(tiny.build_model("llama"))[0], []
        shared.pass_tokens = 32
        answered(shared, items(count))
        shared.forward.model.register_forward_pre_hook(
            lambda _, __, inputs: widths.append(inputs["attention_mask"].shape[-1]), with_kwargs=True
        )
        answered(shared, items(count))
        return max(widths)

    assert widest(20) <= widest(200) <= len(SHOTS) + 4 + 32


def test_window_that_no_config_names_is_found(caplog):
    model = tiny.build_model("mistral")
    window = model.config.sliding_window
    shared, unshared = scorers(model)
    shared.span = float("inf")  # As if tomorrow's config called it something else.
    answered(shared, items(3, SHOTS[: window - 8]))
    assert shared.unshared_because is None
    assert_close(answered(shared, items(3)), answered(unshared, items(3)))
    assert "would not be exact" in caplog.text and "length of 54 tokens" in caplog.text


def test_requests_past_a_named_window_go_unshared_and_the_rest_stay_shared(caplog):
    shared, unshared = scorers(tiny.build_model("mistral"))
    requests = items(3) + items(3, SHOTS[:5])
    assert_close(answered(shared, requests), answered(unshared, requests))
    assert shared.unshared_because is None and "attention window (24 tokens)" in caplog.text


def test_kernel_that_takes_no_mask_is_not_given_one(caplog):
    def causal_only(module, query, key, value, attention_mask, **options):
        assert attention_mask is None
        return sdpa_attention_forward(module, query, key, value, None, **options)

    AttentionInterface.register("causal_only", causal_only)
    model = tiny.build_model("llama")
    expected = answered(scorers(model)[0], items(3))
    model.set_attn_implementation("causal_only")
    assert_close(answered(scorers(model)[0], items(3)), expected)
    assert "attention kernel (causal_only)" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "gemma2", "opt", "mixtral", "mamba"])
def test_gradients_are_the_same_shared_unshared_and_checkpointed(kind):
    def gradient(share, checkpointed):
        model = tiny.build_model(kind).requires_grad_(False)
        generator = tiny.random_generator(model.get_input_embeddings().embedding_dim).requires_grad_(True)
        if checkpointed:
            checkpoint_layers(model)
        scorer, saved = Scorer(model, Perturbation(generator, 0.05), share=share), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            total = scorer.log_likelihoods(items(3, SHOTS[:8]), 9).sum()
        total.backward()
        return generator.project.weight.grad, sum(saved)

    expected, _ = gradient(False, False)
    (shared, kept), (checkpointed, kept_checkpointed) = gradient(True, False), gradient(True, True)
    assert expected.abs().max() > 1e-3 and kept_checkpointed < kept
    assert_close(shared, expected)
    assert_close(checkpointed, expected)


def test_check_that_ran_out_of_memory_is_made_again():
    shared, unshared = scorers(tiny.build_model("mistral"))
    shared.span = float("inf")

    def exhaust(*_):
        raise RuntimeError("CUDA out of memory.")

    with shared.forward.model.register_forward_pre_hook(exhaust), pytest.raises(RuntimeError):
        answered(shared, items(3))
    assert_close(answered(shared, items(3)), answered(unshared, items(3)))


def test_a_tie_is_no_correction():
    goal = same_choice([-1.0, -3.0], [" red", " tan"])
    met = [goal(SteeredScores(torch.tensor([first, -2.0]), torch.zeros(2))) is None for first in (-1.9, -2.0)]
    assert met == [True, False]


def test_a_token_that_only_ties_is_not_the_one_written():
    model = tiny.build_model("llama").requires_grad_(False)
    model.lm_head.weight.zero_()
    steering = Steering(Scorer(model), 0.05, None)
    with torch.no_grad():
        outcomes = steering([[Request.fitted([5, 6], [token], 64)] for token in (0, 9)], [torch.zeros(2, 32)] * 2)
    assert [same_text(outcome) is None for outcome in outcomes] == [True, False]
