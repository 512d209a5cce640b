"""On every architecture: ζ = 0 is `hf`, and with ζ > 0 nothing but the prompt decides δ."""

import functools

import pytest
import tiny
import torch
from lm_eval.models.huggingface import HFLM
from tiny import assert_close, generations, perplexities, scores

from deconiep_lm_eval import DeconIEPLM

pytestmark = pytest.mark.parametrize("kind", tiny.ARCHITECTURES, scope="module")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHOTS = "The following are multiple choice questions with answers about the weather on the other side\n"
PROMPTS = ["What colour?", "What colour is the lamp?", SHOTS + "Is it red?", SHOTS + "Is the door in room seven green?"]
PAIRS = [(prompt, choice) for prompt in PROMPTS for choice in (" red", " the lamp is green", " the door")]
PAIRS += [("", "the lamp"), ("What colour", "? red"), PAIRS[0]]
TEXTS = ["the lamp is green", SHOTS * 3]
UNSHARED = {"bloom", "mpt", "mamba", "falcon_h1", "lfm2", "openai-gpt"}


@pytest.fixture(scope="module")
def load(kind, model_folder, generator_folder):
    @functools.cache
    def build(zeta, batch_size=4, **arguments):
        common = {"device": DEVICE, "batch_size": batch_size, "max_length": 64}
        if zeta is None:
            # Its logits cache misreads requests that differ only in where the context ends.
            return HFLM(model_folder(kind), logits_cache=False, **common, **arguments)
        return DeconIEPLM(model_folder(kind), generator_folder(kind), zeta, **common, **arguments)

    return build


def test_zeta_zero_equals_hf(load):
    ours, stock = load(0), load(None)
    found, expected = (lm.loglikelihood(tiny.instances("loglikelihood", PAIRS)) for lm in (ours, stock))
    assert_close(*(torch.tensor([value for value, _ in answers]) for answers in (found, expected)))
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    assert_close(perplexities(ours, TEXTS), perplexities(stock, TEXTS))
    for prompts in (PROMPTS, PROMPTS[2:]):
        assert generations(ours, prompts) == generations(stock, prompts)


def test_scores_are_those_of_the_formula(load):
    """Against e + ζ·G(e) worked out here for one request at a time."""
    lm, plain = load(0.05), load(None)
    generator, expected = lm._scoring._saved.generator, []
    for prompt, choice in PAIRS[:12]:
        context, ending = plain._encode_pair(prompt, choice)

        def perturb(_, __, embeddings, length=len(context)):  # noqa: B008
            embeddings[0, :length] += 0.05 * generator(embeddings[0, :length])

        with plain.model.get_input_embeddings().register_forward_hook(perturb), torch.no_grad():
            logits = plain.model(torch.tensor([context + ending[:-1]], device=DEVICE)).logits[0, -len(ending) :]
        expected.append(logits.log_softmax(-1)[range(len(ending)), ending].sum())
    assert_close(scores(lm, PAIRS[:12]), torch.stack(expected).cpu())
    assert (scores(lm, PAIRS) - scores(plain, PAIRS)).abs().max() > 1e-2


def test_batch_size_and_order_change_nothing(load):
    batched, single = load(0.05), load(0.05, 1, share_prefixes=False)
    assert_close(scores(batched, PAIRS[::-1]).flip(0), scores(single, PAIRS))
    assert_close(perplexities(batched, TEXTS[::-1]).flip(0), perplexities(single, TEXTS))
    expected = generations(single, PROMPTS)
    assert generations(batched, PROMPTS[::-1])[::-1] == expected
    assert generations(batched, PROMPTS[2:]) == expected[2:]
    assert generations(load(0.05, 1), PROMPTS) == expected


def test_generation_is_greedy_under_the_scored_distribution(load):
    lm = load(0.5)
    for prompt in PROMPTS:
        context = lm.tok_encode(prompt)
        written = lm._model_generate(torch.tensor([context], device=DEVICE), len(context) + 5, [])[
            0, len(context) :
        ].tolist()
        assert lm._loglikelihood_tokens([((prompt, ""), context, written)])[0][1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sharing_is_used_just_where_it_is_exact(kind, load, dtype):
    lm = load(0.05, 4, dtype=dtype)
    scores(lm, PAIRS[:3])
    assert (lm.get_model_info()["deconiep"]["unshared_because"] is not None) == (kind in UNSHARED)


def test_bound_holds_in_bfloat16(load):
    lm, changes = load(1e-3, 4, dtype="bfloat16"), []
    layer = lm.model.get_input_embeddings()
    # A hook on the layer would run before ours, so watch what the layer's call returns.
    call = layer._call_impl

    def watch(ids):
        output = call(ids)
        changes.append(float((output.float() - layer.forward(ids).float()).abs().max()))
        return output

    layer._call_impl = watch
    scores(lm, PAIRS)
    generations(lm, PROMPTS)
    assert 0 < max(changes) <= 1e-3 * (1 + 1e-6)
