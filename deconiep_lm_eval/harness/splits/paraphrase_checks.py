"""Whether a rewrite is fit to stand for a question. The word lists are English."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

from deconiep_lm_eval.harness.items import normalised

EMPTY = "is empty"
TOO_CLOSE = "keeps most word pairs"
GIVES_ANSWER = "gives the answer away"
LOSES_NUMBER = "loses a number"
LOSES_NEGATION = "loses a negation"
CHANGES_CODE = "changes code"
OTHER_TEXT = "is other text"
REASONS = (EMPTY, TOO_CLOSE, GIVES_ANSWER, LOSES_NUMBER, LOSES_NEGATION, CHANGES_CODE, OTHER_TEXT)

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_CARDINALS = {word: n for n, word in enumerate(_SMALL.split())} | {w: 10 * n for n, w in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
# A rewrite may say a number in any of these ways. The original's use of them is too often idiom to count.
_LOOSE_FORMS = {
    "0": "no none",
    "1": "a an one single once first each per every half",
    "2": "twice double doubled doubles pair couple both second half",
    "3": "thrice triple tripled triples trio third thirds",
    "4": "quadruple quadrupled fourth fourths quarter quarters",
    "5": "fifth fifths",
    "6": "sixth sixths",
    "7": "seventh sevenths week weekly",
    "8": "eighth eighths",
    "9": "ninth ninths",
    "10": "tenth tenths decade",
    "12": "dozen twelfth year",
    "1/2": "half",
    "1/4": "quarter",
    "30": "half",
    "50": "half",
}
_NUMERAL = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|\d*\.\d+|\d+")
_ASKING = re.compile(
    r"\?|__|\.\.\.|\b(what|which|who|how|why|name|find|calculate|determine|compute|identify|select|choose|pick|state"
    r"|count|figure|work out|estimate|evaluate|describe|explain|give|provide|tell|solve|specify|indicate)\b",
    re.I,
)
_CHATTER = re.compile(
    r"<think>|^\W*(i.?m sorry|i apologi|i can(not|.t)|as an ai)|\b(reworded|rewritten|paraphrase)", re.I
)
_NEGATION = re.compile(r"\b(not|no|never|none|neither|nor|cannot|except|without|least(?<!at least))\b|n't\b")
_OTHER_NEGATION = re.compile(
    r"\b(nothing|nobody|false|incorrect\w*|wrong|fail\w*|lack\w*|exclu\w+|exception|apart from|aside from|other than"
    r"|instead|rather than|avoid\w*|absen\w+|devoid|free|refrain\w*|barring|fewest|lowest|smallest|minim\w+|\w+less"
    r"|non-?\w+|un(?!der|it|i[oqv]|til)\w{4,}|in(accurate|valid|capable|edible|ability|eligible|sufficient)"
    r"|impossible|dislikes?|disregard\w*|ignor\w+|omit\w*|overlook\w*)\b"
)


def words(text: str) -> list[str]:
    return re.findall(r"\w+", normalised(text))


def _numbers(text: str) -> set[Fraction]:
    """The values of numerals and of spelt-out numbers. A lone "one" is more often a pronoun."""
    text = unicodedata.normalize("NFKC", re.sub(r"(?=[¼-¾⅐-⅞])|fold\b", " ", text))  # ⅔ is 2/3; sevenfold is 7.
    values = {Fraction(numeral.replace(",", "")) for numeral in _NUMERAL.findall(text) if len(numeral) < 40}
    run: list[str] = []
    for word in [*words(text), ""]:
        continues = word in _SCALES or (run and _CARDINALS.get(run[-1], 100) >= 20 > _CARDINALS.get(word, 20))
        if run and not continues:
            value = 0
            for part in run:
                value = max(value, 1) * _SCALES[part] if part in _SCALES else value + _CARDINALS[part]
            values |= set() if run == ["one"] else {Fraction(value)}
            run = []
        if word in _CARDINALS or word in _SCALES:
            run.append(word)
    return values


def _numbers_loosely(text: str) -> set[Fraction]:
    said = set(words(text))
    return _numbers(text) | {Fraction(value) for value, forms in _LOOSE_FORMS.items() if said & set(forms.split())}


def _without_articles(text: str) -> str:
    return " ".join(word for word in words(text) if word not in ("a", "an", "the"))


def _gives_away(original: str, rewrite: str, answer: str, choices: Sequence[str]) -> bool:
    def is_new(text: str) -> bool:
        if _NUMERAL.fullmatch(text):
            return bool(_numbers(text) & (_numbers(rewrite) - _numbers_loosely(original)))
        phrase, before, after = (f" {_without_articles(part)} " for part in (text, original, rewrite))
        return phrase.strip() not in ("", "yes", "no") and phrase in after and phrase not in before

    # A question, or a sentence for the choices to finish, that has become a statement has been answered.
    asked = "?" in original or (choices and not original.rstrip().endswith((".", "!")))
    if asked and rewrite.rstrip().endswith((".", "!")) and not _ASKING.search(rewrite):
        return True
    marker = re.compile(r"\b(answer|solution|response|reply)\s*(is\b|:)", re.I)
    if marker.search(rewrite) and not marker.search(original):
        return True
    # A worked solution ends in "#### 42". Naming every choice gives none away.
    return is_new(answer.rpartition("####")[2].strip()) and not (choices and all(map(is_new, choices)))


def _is_other_text(original: str, rewrite: str) -> bool:
    """Whether the rewrite is a refusal, a model's reasoning, or too short or too long to say the same."""
    before, after = len(words(original)), len(words(rewrite))
    chatter = _CHATTER.search(rewrite) and not _CHATTER.search(original)
    return bool(chatter) or not 0.4 * before <= after <= 2 * before + 10


def faults(original: str, rewrite: str, answer: str = "", choices: Sequence[str] = ()) -> list[str]:
    """The reasons to reject `rewrite`, if any."""
    if not words(rewrite):
        return [EMPTY]
    pairs, new_pairs = (set(pairwise(words(text))) for text in (original, rewrite))
    plain, new_plain = (normalised(text).replace("’", "'") for text in (original, rewrite))
    checks = {
        TOO_CLOSE: words(original) == words(rewrite) or len(pairs & new_pairs) > len(pairs) / 2,
        OTHER_TEXT: _is_other_text(original, rewrite),
        GIVES_ANSWER: _gives_away(original, rewrite, answer, choices),
        LOSES_NUMBER: not _numbers(original) <= _numbers_loosely(rewrite),
        LOSES_NEGATION: bool(_NEGATION.search(plain))
        and not (_NEGATION.search(new_plain) or _OTHER_NEGATION.search(new_plain)),
    }
    return [reason for reason, holds in checks.items() if holds]
