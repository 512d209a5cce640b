"""A number or a date as an English spreadsheet shows it under a format code.

Item ids hash this text. The libraries for it round halves otherwise, or guess at a format that they do not know.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE)
_COLOUR = r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]"
_DECIMAL = re.compile(
    r"(?P<head>[^0#?.]*)(?P<whole>(?:[^.E]*[0#?])?)(?P<scale>,*)(?:(?P<point>\.)(?P<places>[0#?]*)(?P<rescale>,*))?"
    r"(?:E(?P<sign>[+-])(?P<power>[0#]+))?(?P<tail>[^0#?E]*)"
)
_FRACTION = re.compile(r"(?P<whole>[0#?]+ +)?[0#?]+ */ *(?P<below>[1-9]\d*|[0#?]+)")
# These follow the reader's locale, or are what libraries write when no format was chosen.
_ISO_DATES = re.compile(r"mm-dd-yy|m/d/yy h:mm|yyyy-mm-dd hh?:mm:ss|general|\[\$-(f[48]00|x-sys).*", re.IGNORECASE)
_LITERAL = "\0"
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


class UnknownFormatError(ValueError):
    """The format code uses something that this module cannot render."""


def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    # openpyxl's copy of the accounting format lacks its semicolons.
    for token in _TOKEN.findall(code.replace(")_(", ");_(")):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token[0] in '"\\':
        return token[1:].removesuffix('"') if token[0] == '"' else token[1:]
    if token[0] in "_*" or re.fullmatch(_COLOUR, token, re.IGNORECASE):
        return ""
    if currency := re.fullmatch(r"\[\$([^-]*)(-.*)?\]", token):
        return currency[1]
    if re.match(r"[A-Za-z0\[]", token):
        raise UnknownFormatError
    return token


def shown_number(value: int | float, code: str) -> str:
    sections = _sections(code)
    if sections[1:] and "@" in sections[-1]:
        sections.pop()
    if re.search(r"\[[<>=]", code):
        raise UnknownFormatError
    section = 1 if value < 0 and sections[1:] else 2 if value == 0 and sections[2:] else 0
    pattern, literals = "", []
    for token in sections[section]:
        if token.lower() in ("general", "@"):
            pattern += "G"
        elif re.fullmatch(r"[\d#?.,%/]|[Ee][+-]", token):
            pattern += token.upper()
        elif _literal(token) == " ":
            pattern += " "
        else:
            pattern += _LITERAL
            literals.append(_literal(token))
    # A spreadsheet keeps 15 digits, and rounds those and not the binary value.
    size = abs(Decimal(value if isinstance(value, int) else f"{value:.15g}")) * 100 ** pattern.count("%")
    digits = _digits(size, pattern)
    minus = "-" if value < 0 and section == 0 and re.search("[1-9]", digits) else ""
    if shown := re.sub(_LITERAL, lambda _: literals.pop(0), digits).strip():
        return minus + shown
    raise UnknownFormatError


def _rounded(size: Decimal, places: int) -> Decimal:
    return size.quantize(Decimal(1).scaleb(-places), context=_ROUNDING)


def _digits(size: Decimal, pattern: str) -> str:
    if not re.search("[0#?]", pattern):
        return pattern.replace("G", f"{size:f}" if -10 < size.adjusted() < 21 else f"{size.normalize():E}")
    if fraction := _FRACTION.search(pattern):
        return pattern.replace(fraction[0], _fraction(size, bool(fraction["whole"]), fraction["below"]))
    if not (match := _DECIMAL.fullmatch(pattern)):
        raise UnknownFormatError
    parts = match.groupdict("")
    size, places, exponent = size / 1000 ** len(parts["scale"] + parts["rescale"]), len(parts["places"]), ""
    if parts["power"]:
        step = len(parts["whole"]) or 1
        power = size.adjusted() // step * step if size else 0
        power += step * (_rounded(size.scaleb(-power), places) >= 10**step)
        size = size.scaleb(-power)
        exponent = f"E{'-' if power < 0 else parts['sign'].strip('-')}{abs(power):0{len(parts['power'])}}"
    whole, _, decimals = f"{_rounded(size, places):f}".partition(".")
    decimals = decimals.rstrip("0").ljust(parts["places"].rfind("0") + 1, "0")
    return parts["head"] + _whole(whole, parts["whole"]) + parts["point"] + decimals + exponent + parts["tail"]


def _whole(digits: str, pattern: str) -> str:
    digits = digits.lstrip("0").zfill(len(re.findall("[0#?]", "".join(pattern.partition("0")[1:]))))
    if "," in pattern:
        return re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits) + _LITERAL * pattern.count(_LITERAL)
    # Digits fill the places from the right, as in 000-0000, and the first place takes what is left.
    shown = ""
    for symbol in reversed(pattern[1:]):
        shown, digits = (digits[-1:] + shown, digits[:-1]) if symbol in "0#?" else (symbol + shown, digits)
    return digits + shown


def _fraction(size: Decimal, mixed: bool, below: str) -> str:
    if below[0] in "0#?":
        above, denominator = Fraction(size).limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    else:
        above, denominator = int(_rounded(size * int(below), 0)), int(below)
    if not mixed:
        return f"{above}/{denominator}"
    whole, above = divmod(above, denominator)
    return f"{whole or ''} {above}/{denominator}".strip() if above else str(whole)


def shown_date(value: date | time | timedelta, code: str) -> str:
    if not isinstance(value, timedelta) and _ISO_DATES.fullmatch(code):
        return value.isoformat().removesuffix("T00:00:00")
    day_zero = datetime(1899, 12, 30)
    if isinstance(value, timedelta):
        moment = day_zero + value
    elif isinstance(value, time):
        moment = datetime.combine(day_zero, value)
    else:
        moment = datetime.fromisoformat(value.isoformat())
    moment += timedelta(seconds=0.5)
    tokens = _sections(code)[0]
    codes = [token.lower() for token in tokens]
    if moment < day_zero and isinstance(value, timedelta):
        raise UnknownFormatError
    hour = (moment.hour % 12 or 12) if "am/pm" in codes else moment.hour
    numbers = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    words = {"yy": "%y", "yyyy": "%Y", "am/pm": "AM" if moment.hour < 12 else "PM"}
    if not re.search(r"\[\$-(?!\w*09\]|en)", code):  # Other languages have their own names.
        words |= {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
    units = [part.lstrip("[")[:1] if re.fullmatch(r"\[?[ymdhs]+\]?", part) else "" for part in codes]
    shown = ""
    for position, (part, unit) in enumerate(zip(codes, units, strict=True)):
        if part in words:
            shown += moment.strftime(words[part])
        elif part[0] == "[" and unit in ("h", "m", "s"):
            elapsed = (moment - day_zero) // timedelta(seconds={"h": 3600, "m": 60, "s": 1}[unit])
            shown += f"{elapsed:0{len(part) - 2}}"
        elif unit in numbers and len(part) <= 2:
            before, after = "".join(units[:position]), "".join(units[position + 1 :])
            is_minute = unit == "m" and (before.endswith("h") or after.startswith("s"))
            shown += f"{moment.minute if is_minute else numbers[unit]:0{len(part)}}"
        else:
            shown += _literal(tokens[position])
    return shown
