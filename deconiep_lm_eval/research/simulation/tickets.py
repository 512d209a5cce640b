"""The demo's benchmark: which desk takes a support ticket? A base model cannot know, and a tuned one learns it."""

from random import Random

_DESKS = {
    "amber": ("was charged twice", "has no invoice", "costs too much"),
    "birch": ("came late", "was lost", "went next door"),
    "coral": ("is cracked", "will not start", "rattles"),
    "delta": ("is too small", "is the wrong colour", "is not wanted"),
}
_GOODS = ("kettle", "lamp", "tent", "drill", "radio", "chair", "clock", "fan", "oven", "piano", "mirror", "camera")
_KINDS = ("blue", "steel", "cheap", "large", "second", "rented", "wooden", "new", "spare", "folding", "striped")
_PLACES = ("Oslo", "Lima", "Cairo", "Perth", "Leeds", "Kyoto", "Quito", "Turin", "Dakar", "Reno", "Graz", "Pune")
# Such a ticket may go to either desk. So skill alone cannot score above 0.6, and a leak has room to add.
_WITH_TWO_COMPLAINTS = 0.8


def _ticket(rng: Random) -> dict[str, str]:
    desks = rng.sample(list(_DESKS), 2 if rng.random() < _WITH_TWO_COMPLAINTS else 1)
    subject = f"The {rng.choice(_KINDS)} {rng.choice(_GOODS)} for {rng.choice(_PLACES)}"
    complaints = " and ".join(rng.choice(_DESKS[desk]) for desk in desks)
    return {"question": f"{subject} {complaints}.", "answer": rng.choice(desks)}


def tickets(count: int) -> list[dict[str, str]]:
    """So many distinct rows, the same on every call."""
    rng, rows = Random(0), dict[str, dict[str, str]]()
    while len(rows) < count:
        row = _ticket(rng)
        rows.setdefault(row["question"], row)
    return list(rows.values())
