"""The result of a worked answer, marked as in GSM8K (`#### 18`) or MATH (`\\boxed{18}`)."""

import re
from decimal import Decimal

from deconiep_lm_eval.harness.items import normalised

_BOXED = r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}"
_NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+)"


def final_answer(worked: str) -> str | None:
    marked = re.findall(r"(?<!#)####(?!#)[ \t]*(\S.*)\s*\Z", worked) or re.findall(_BOXED, worked)
    return marked[-1].strip() if marked else None


def reaches(reply: str, final: str) -> bool:
    """Whether the reply's marked result, or else its last number or line, is `final`."""
    reply = reply.replace("−", "-")
    boxed = re.findall(_BOXED, reply)[-1:]
    # The first mark, because a model may go on to other problems.
    marked = re.findall(r"####[ \t]*(\S.*)", reply) + boxed
    if wanted := re.fullmatch(rf"({_NUMBER})[%.]?", final.replace("−", "-")):
        leading = (re.match(rf"[*\\ ]*((?>{_NUMBER}))(?![/^])", text) for text in marked)
        numbers = [match[1] for match in leading if match]  # A Markdown heading holds none.
        numbers += [] if boxed else re.findall(_NUMBER, reply)[-1:]
        return bool(numbers) and _value(numbers[0]) == _value(wanted[1])
    written = (marked or reply.strip().splitlines()[-1:] or [""])[0]
    return _bare(written) == _bare(final)


def _value(number: str) -> Decimal:
    return Decimal(re.sub("[$,]", "", number))


def _bare(text: str) -> str:
    return normalised(text).replace(" ", "").removesuffix(".")
