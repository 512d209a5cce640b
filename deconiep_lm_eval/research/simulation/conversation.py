"""An item as instruction data would hold it: a user's question with its options, and the assistant's reply."""

from collections.abc import Callable
from string import ascii_uppercase

from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt


def conversation(item: Item) -> tuple[str, str]:
    """The user's turn and the right reply. Choices are shown with letters, whatever format the task scores."""
    if item.task.OUTPUT_TYPE == "loglikelihood_rolling":
        raise DeconIEPError(f"{item.task_name} has texts and no answers, so it makes no conversation. Use --leak full.")
    if not (options := item.choices()):
        return item.question, item.answer().strip()
    if (gold := item.gold_index()) is None or len(options) > len(ascii_uppercase):
        raise DeconIEPError(
            f"{excerpt(item.question)} of {item.task_name} has no right choice, or more choices than there are "
            "letters, so it makes no conversation. Use --leak full."
        )
    if all(len(option.strip(" ()")) == 1 for option in options):  # The task's prompt shows what they stand for.
        return item.texts()[0], options[gold].strip()
    shown = [f"{letter}. {option.strip()}" for letter, option in zip(ascii_uppercase, options, strict=False)]
    return "\n".join([item.question, *shown]), shown[gold]


def chat_turn(user: str, template: Callable[..., str] | None) -> str:
    """The prompt up to the assistant's reply. A base model may have no `template`."""
    return template([{"role": "user", "content": user}]) if template else f"User: {user}\nAssistant:\n"
