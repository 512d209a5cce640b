"""--gen_kwargs, read as `lm_eval` reads it."""

from typing import Any

from lm_eval._cli.utils import key_val_to_dict, try_parse_json
from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.runtime.errors import DeconIEPError, did_you_mean

# Any other may name code to run, as custom_generate does.
PLAIN_OPTIONS = (
    *("until", "stop", "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens", "min_new_tokens"),
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "num_beams", "length_penalty"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)


def generation_settings(text: str | None) -> dict[str, Any]:
    try:
        given = found if isinstance(found := try_parse_json(text or "{}"), dict) else key_val_to_dict(str(text))
        given = {key.strip(): value for key, value in given.items()}
        normalize_gen_kwargs(given)
    except (TypeError, ValueError) as error:
        raise DeconIEPError(f"--gen_kwargs cannot be read ({error}). Write key=value,key=value or JSON.") from None
    for key in given.keys() - set(PLAIN_OPTIONS):
        # The model would refuse it only once it has loaded. Those that it knows are often near ours in spelling.
        if (hint := did_you_mean(key, PLAIN_OPTIONS, cutoff=0.8)) and not _is_known(key):
            raise DeconIEPError(f"--gen_kwargs has the unknown setting '{key}'.{hint}")
    return given


def _is_known(key: str) -> bool:
    from transformers import GenerationConfig

    return hasattr(GenerationConfig(), key) or key in ("min_tokens", "stop_token_ids")
