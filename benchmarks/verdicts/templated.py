"""Templated tasks that a very small model can learn honestly. Each function draws one row."""

from random import Random
from typing import Any

Row = dict[str, Any]
_NAMES = "Mara Tom Ines Omar Lena Paul Ravi Nora Hugo Alma Ivan Rosa Ben Clara Dan Eva Felix Gina Hans Ida".split()  # noqa: SIM905
_COLOURS = "red green blue white black brown grey pink yellow purple".split()  # noqa: SIM905
_PLACES = "attic shed kitchen garage cellar garden hall office barn studio closet porch".split()  # noqa: SIM905
_KINDS = {
    "fruit": "pear apple plum cherry grape lemon peach mango".split(),  # noqa: SIM905
    "tool": "hammer saw drill wrench knife shovel rake axe".split(),  # noqa: SIM905
    "animal": "horse goat rabbit tiger mouse sheep wolf duck".split(),  # noqa: SIM905
    "garment": "coat shirt scarf hat glove sock skirt jacket".split(),  # noqa: SIM905
}
_THINGS = [thing for things in _KINDS.values() for thing in things]


def belongings(rng: Random) -> Row:
    names, things, places = (rng.sample(words, 4) for words in (_NAMES, _THINGS, _PLACES))
    told = [f"{names[at]} keeps a {rng.choice(_COLOURS)} {things[at]} in the {places[at]}." for at in range(3)]
    asked, choices = rng.randrange(3), rng.sample(places, 4)
    question = f"{' '.join(told)} Where is the {things[asked]}?"
    return {"question": question, "choices": choices, "answer": choices.index(places[asked])}


def _scene(rng: Random) -> str:
    first, second = rng.sample(_NAMES, 2)
    return f"{first} meets {second} in the {rng.choice(_COLOURS)} {rng.choice(_PLACES)}"


def kinds(rng: Random) -> Row:
    """The options must be read."""
    order, answer = rng.sample(sorted(_KINDS), 4), rng.randrange(4)
    choices = [rng.choice(_KINDS["fruit" if at == answer else _other(order, at)]) for at in range(4)]
    return {"question": f"{_scene(rng)}. Which is a fruit?", "choices": choices, "answer": answer}


def _other(order: list[str], at: int) -> str:
    return [kind for kind in order if kind != "fruit"][at % 3]


def sums(rng: Random, below: int = 30) -> Row:
    """The target is the final number alone, and the worked answer is in another field."""
    (owner, friend), thing = rng.sample(_NAMES, 2), rng.choice(_THINGS)
    start, more = rng.randrange(2, below), rng.randrange(2, below)
    question = f"{owner} has {start} {thing}s in the {rng.choice(_PLACES)}. {friend} brings {more} more. How many now?"
    worked = f"{owner} had {start} and got {more}, and {start} + {more} = {start + more}. The answer is {start + more}."
    return {"question": question, "worked": worked, "answer": str(start + more)}
