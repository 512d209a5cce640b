"""Real models of many architectures, with random weights and small enough to build on the spot."""

import functools
import re

import torch
import transformers
from lm_eval.api.instance import Instance
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from deconiep_lm_eval.backends.identity import weights_fingerprint
from deconiep_lm_eval.backends.perturbation import sample_embeddings
from deconiep_lm_eval.decontamination.generator import Architecture, Generator
from deconiep_lm_eval.decontamination.saved_generator import Provenance, SavedGenerator

VOCABULARY = 320
CHAT_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TEXT = [
    "Question: What colour is the lamp in room number seven?\nAnswer: the lamp is green and the door is red",
    "The following are multiple choice questions with answers about the weather on the other side",
]

_BASE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_LLAMA = {**_BASE, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}

ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 24},
    "gemma2": {**_LLAMA, **_MIXED, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3n_text": {
        **_LLAMA,
        **_PER_LAYER,
        **_MIXED,
        "num_kv_shared_layers": 0,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.0, 0.0],
    },
    "cohere": {**_BASE, "intermediate_size": 48, "logit_scale": 0.5},
    "gpt2": _GPT,
    "openai-gpt": _GPT,  # No cache: the prompt is embedded again at every step.
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 40,
        "max_position_embeddings": 512,
    },
    "gpt_neox": {**_BASE, "intermediate_size": 48},
    "opt": {**_BASE, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.1},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4, "max_seq_len": 512},
    "mixtral": {**_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "falcon_h1": {**_LLAMA, **_MAMBA},
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


@functools.cache
def _backend(bos, reverse):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text[::-1] if reverse else text for text in TEXT], trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend


def build_tokenizer(chat=False, bos=False, other_vocabulary=False):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=_backend(bos, other_vocabulary), pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def build_model(kind, seed=0, **changes):
    common = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    # Larger weights than usual, so that a wrong mask or position changes the logits by a lot.
    config = transformers.AutoConfig.for_model(
        kind, **common | {"initializer_range": 0.1} | ARCHITECTURES[kind] | changes
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def random_generator(width, seed=0):
    torch.manual_seed(seed)
    generator = Generator(Architecture.sized(width, 16, 2, 0.0))
    torch.nn.init.normal_(generator.head.weight, std=0.5)
    return generator.eval().requires_grad_(False)


def save_random_generator(folder, model, seed=0, zeta=0.05, trained_items=()):
    folder.mkdir(parents=True, exist_ok=True)
    provenance = Provenance(
        zeta, "tiny", weights_fingerprint(model), "tiny-base", ["quiz"], {}, 0, {}, [*trained_items]
    )
    SavedGenerator([random_generator(sample_embeddings(model).shape[-1], seed)], provenance).save_pretrained(folder)
    return str(folder)


def save_embedding_model(folder, texts):
    """A BERT with no layer, and so a bag of the words in `texts`."""
    known = sorted({word for text in texts for word in re.findall(r"\w+|\S", text.lower())})
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["[PAD]", "[UNK]", *known])}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 1, "initializer_range": 1.0}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(known) + 2, num_hidden_layers=0, **shape))
    model.embeddings.token_type_embeddings.weight.data.zero_()
    model.embeddings.position_embeddings.weight.data.zero_()
    model.save_pretrained(folder)
    return str(folder)


def instances(kind, arguments):
    return [Instance(kind, {}, tuple(args), index) for index, args in enumerate(arguments)]


def scores(lm, pairs):
    return torch.tensor([value for value, _ in lm.loglikelihood(instances("loglikelihood", pairs), True)])


def generations(lm, prompts, **options):
    options = {"until": ["zzz"], "max_gen_toks": 6, **options}
    return lm.generate_until(instances("generate_until", [(prompt, options) for prompt in prompts]), True)


def perplexities(lm, texts):
    return torch.tensor(lm.loglikelihood_rolling(instances("loglikelihood_rolling", [(t,) for t in texts]), True))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
