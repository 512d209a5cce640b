"""Text without what an edit changes: its escapes, markup, letter case, spacing and punctuation."""

import html
import re
import string
import unicodedata
from functools import lru_cache

_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_ENTITY = re.compile(r"&(?:amp;)*#?\w{1,10};")
# Strict, so that `a <b and c> d` in code is no tag, and nor is an SVG path that a question asks about. None holds a
# line break, which would move the lines that follow.
_ATTRIBUTES = r"""(?: +[\w-]+=(?:"[^"\n]{0,300}"|'[^'\n]{0,300}'|[\w-]+))+"""
_OF_TEXT = "a|b|i|p|u|br|em|li|ol|ul|td|th|tr|div|pre|sub|sup|code|font|mark|span|strong|table|blockquote|h[1-6]"
_TAG = re.compile(rf"<(?:/?[a-z][\w-]{{0,20}}|(?:{_OF_TEXT}){_ATTRIBUTES}) */?>", re.I)
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")
_NO_LETTER = re.compile(r"[\W_]+")
_NO_SYMBOL = re.compile(r"^(?:> )+|[^][(){}<>+*/=^\n]+|\n", re.M)
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_DROPPED = bytes(code for code in range(128) if not chr(code).isalnum())
WORD = re.compile(r"[^\W_]+")


def _unescaped(escape: re.Match[str]) -> str:
    return _on_one_line(chr(int(escape[1], 16))) if escape[1] else " "


def _on_one_line(text: str) -> str:
    return text.replace("\n", " ")


def unmarked(text: str) -> str:
    """The text without escapes, entities and tags. It has as many lines as before."""
    if "\\" in text:
        text = _ESCAPE.sub(_unescaped, text)
    if "&" in text:
        text = _ENTITY.sub(lambda entity: _on_one_line(html.unescape(re.sub("(amp;)+(?=.)", "", entity[0]))), text)
    return _TAG.sub(" ", text) if "<" in text else text


@lru_cache(2**14)
def _folded(run: str) -> str:
    return _NO_LETTER.sub("", unicodedata.normalize("NFKD", run).casefold())


def letters(text: str) -> bytes:
    """Its letters and digits alone, in lower case and with no accents. Those of a text are those of its parts."""
    if not text.isascii():
        text = _BEYOND_ASCII.sub(lambda run: _folded(run[0]), text)
    return text.encode().translate(_LOWER, _DROPPED)


def symbols(text: str) -> str:
    """Its brackets and operators, but for the marks of a quotation."""
    return _NO_SYMBOL.sub("", text)


def words(text: str) -> bytes:
    """As `letters`, with a space around each word."""
    return b" %b " % b" ".join(filter(None, map(letters, WORD.findall(text))))
