"""Rendering a chat as `hf` does, and noting where the template prints the date."""

import re
from functools import partial
from typing import Any

from lm_eval.models.huggingface import HFLM

from deconiep_lm_eval.runtime.keys import DatedPrompt


def chat_prompt(lm: Any, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    render = partial(HFLM.apply_chat_template, lm, chat_history, add_generation_prompt)
    if "strftime_now" not in str(lm.tokenizer.chat_template):
        return str(render())
    prompt, template_args = DatedPrompt(render()), lm.chat_template_args
    # Without the call, the date's format stands in its place.
    template = re.sub(r"\bstrftime_now\s*\(", "(", lm.tokenizer.get_chat_template(template_args.get("chat_template")))
    lm.chat_template_args = template_args | {"chat_template": template}
    try:
        prompt.undated = render()
    finally:
        lm.chat_template_args = template_args
    return prompt
