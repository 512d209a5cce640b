"""What training and refinement go back through: every layer, and none of the shots."""

import pytest
import tiny
import torch
from accelerate.hooks import attach_align_device_hook
from leaks import totals
from lm_eval.models.huggingface import HFLM
from tiny import assert_close
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from deconiep_lm_eval import DeconIEPLM, TrainSettings, UnsupportedError, train
from deconiep_lm_eval.backends.perturbation import sample_embeddings
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.decontamination.sparse_backward import sparse_backward
from deconiep_lm_eval.decontamination.steering import Steering, with_delta_on_last
from deconiep_lm_eval.decontamination.training.memory import checkpoint_layers

OWN = 5


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x, weight):
        return F.linear(x, weight)


KERNELS = {
    "outside autograd": lambda x, weight: F.linear(x.detach(), weight),
    "no derivative": NoBackward.apply,
    "rounded activations": lambda x, weight: F.linear((x * 64).round() / 64, weight),
}


def with_kernel(model, kernel="outside autograd"):
    """One layer computes as an FP8 kernel does. Real ones need a GPU."""
    layer = model.model.layers[1].mlp.down_proj
    layer.forward = lambda x: KERNELS[kernel](x, layer.weight)
    return model


def steered(model, shots=50, share=True):
    """The choices' scores, their gradient, the tokens of the passes that kept one, and the scorer."""
    scorer, width = Scorer(model.requires_grad_(False), share=share), sample_embeddings(model).shape[-1]
    steering = Steering(scorer, 1.0, None)
    prompt = [*range(10, 10 + shots + OWN)]
    requests = with_delta_on_last(
        [Request.fitted(prompt, ending, 500) for ending in ([7], [8], [9, 7, 8], [8, 9])], OWN
    )
    delta = (0.05 * torch.randn(OWN, width, generator=torch.Generator().manual_seed(0))).requires_grad_()
    steering([requests], [delta])
    lengths = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1])):
        scores = steering([requests], [delta])[0].totals
    return scores, *torch.autograd.grad(scores.sum(), delta), max(lengths), scorer


def slope_of_one_among_four(model, autocast=None):
    """With the operations that the backward pass took."""
    steering = Steering(Scorer(model.requires_grad_(False), autocast=autocast), 1.0, None)
    items = [with_delta_on_last([Request.fitted(range(at, at + OWN), [7, at], 500)], OWN) for at in (10, 20, 30, 40)]
    deltas = [torch.zeros(OWN, sample_embeddings(model).shape[-1], requires_grad=True) for _ in items]
    total = steering(items, deltas)[2].totals.sum()
    with FlopCounterMode(display=False) as counter:
        (slope,) = torch.autograd.grad(total, deltas[2])
    return slope, counter.get_flop_counts()["Global"].get(torch.ops.aten.mm, 0)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_leaving_out_idle_tokens_keeps_the_gradient(kind):
    expected, _ = slope_of_one_among_four(model := tiny.build_model(kind))
    with sparse_backward(model):
        assert_close(slope_of_one_among_four(model)[0], expected)
    assert expected.any()


def test_a_linear_layer_with_a_product_of_its_own_keeps_its_own_gradient():
    """As the scaled weights of compressed-tensors have."""
    layer = (model := tiny.build_model("llama")).model.layers[0].mlp.down_proj
    layer.forward = lambda x: F.linear(x, 5 * layer.weight)
    expected, _ = slope_of_one_among_four(model)
    with sparse_backward(model):
        assert_close(slope_of_one_among_four(model)[0], expected)


@pytest.mark.parametrize("offload", [False, True])
def test_a_model_that_accelerate_has_placed_keeps_its_gradient(offload):
    expected, dense = slope_of_one_among_four(model := tiny.build_model("llama"))
    attach_align_device_hook(model, execution_device="cpu", offload=offload)
    with sparse_backward(model):
        found, operations = slope_of_one_among_four(model)
    assert_close(found, expected)
    assert (operations < dense) != offload


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_finished_items_cost_nothing_in_the_backward_pass(autocast):
    expected, dense = slope_of_one_among_four(model := tiny.build_model("llama"), autocast)
    with sparse_backward(model):
        found, sparse = slope_of_one_among_four(model, autocast)
    assert 0 < sparse <= dense / 4 and (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_layer_that_cuts_the_gradient_stops_refinement(kernel):
    with pytest.raises(UnsupportedError, match=r"layers\.1\.mlp\.down_proj .* no gradient.* refine_steps=0"):
        steered(with_kernel(tiny.build_model("llama"), kernel))


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_no_sound_model_is_refused(kind):
    for dtype in (torch.float32, torch.bfloat16):
        scorer = Scorer(tiny.build_model(kind).to(dtype), share=False)
        with torch.inference_mode():
            scorer.require_gradients()


def test_checkpointed_layers_are_checked_too():
    checkpoint_layers(model := tiny.build_model("llama"))
    Scorer(model).require_gradients()
    with pytest.raises(UnsupportedError):
        Scorer(with_kernel(model)).require_gradients()


@pytest.mark.slow
def test_training_and_scoring_stop_early_and_only_if_they_need_gradients(leaks, tmp_path, monkeypatch):
    def trained(name, out):
        models = {"model": leaks.model(name), "reference": leaks.model("base")}
        return train(TrainSettings(**models, tasks=leaks.file, out=tmp_path / out, width=16, layers=1, epochs=1))

    generator, create = trained("whole", "sound").generator, HFLM._create_model
    monkeypatch.setattr(HFLM, "_create_model", lambda lm, **given: create(lm, **given) or with_kernel(lm._model))
    with pytest.raises(UnsupportedError, match="no gradient"):
        trained("whole", "cut")
    with pytest.raises(UnsupportedError, match="refine_steps=0"):
        DeconIEPLM(leaks.model("whole"), generator)
    assert totals(DeconIEPLM(leaks.model("whole"), generator, refine_steps=0), leaks.rows[:2]).isfinite().all()
    assert trained("clean", "clean").items_flagged == 0


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gemma3n_text", "gpt_neo", "bloom", "mpt"])
@pytest.mark.parametrize("shots", [20, 50])
def test_past_a_window_the_shots_still_keep_no_gradient(kind, shots):
    *found, longest, _ = steered(tiny.build_model(kind), shots)
    *expected, whole, _ = steered(tiny.build_model(kind), shots, share=False)
    assert_close(found, expected)
    assert longest < 2 * OWN and whole > shots


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in ("lfm2", "falcon_h1", "openai-gpt")),
        ("llama", {"max_position_embeddings": 52, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    ],
)
def test_where_no_cache_is_exact_the_whole_prompt_is_used(kind, changes, caplog):
    *found, longest, scorer = steered(tiny.build_model(kind, **changes))
    assert_close(found, list(steered(tiny.build_model(kind, **changes), share=False)[:2]))
    assert longest > 50 and scorer.why_any_unshared and "goes back through an item's shots" in caplog.text


@pytest.mark.parametrize(
    "ask", [lambda lm, text: tiny.scores(lm, [(text, " red")]), lambda lm, text: tiny.generations(lm, [text])]
)
def test_results_say_when_some_requests_went_unshared(model_folder, generator_folder, ask):
    lm = DeconIEPLM(model_folder("mistral"), generator_folder("mistral"))
    ask(lm, "the lamp")
    assert lm.get_model_info()["deconiep"]["unshared_because"] is None
    ask(lm, "the lamp " * 20)
    assert "window (24 tokens)" in lm.get_model_info()["deconiep"]["unshared_because"]
