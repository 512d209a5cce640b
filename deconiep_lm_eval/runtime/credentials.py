"""Keeping access tokens out of what we write."""

import re
from typing import Any

_SECRET_KEY = re.compile(
    r"(hf_|auth_|use_auth_|access_|api_)?token|.*(api_?key|password|secret)|authorization|headers?", re.I
)
_SECRET_ARGUMENT = re.compile(rf"(^|,)\s*(?:{_SECRET_KEY.pattern.replace('.*', '[^,=]*')})=[^,]*", re.I)
# Within reference_args=key=value;key=value.
_INNER_SECRET = re.compile(rf"(?<=[=;])\s*(?:{_SECRET_KEY.pattern.replace('.*', '[^,=;]*')})=[^,;]*", re.I)
_IN_A_URL = re.compile(r"(?<=://)[^/@\s]+@|(?<=[?&])[\w-]*(key|token|secret|sig|code)=[^&,;\s]*", re.I)


def is_secret(key: object) -> bool:
    return bool(_SECRET_KEY.fullmatch(str(key)))


def without_secrets(value: Any) -> Any:
    """A copy of nested settings, or of a `key=value,…` string, with every credential left out."""
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items() if not is_secret(key)}
    if type(value) in (list, tuple):
        return type(value)(map(without_secrets, value))
    if isinstance(value, str):
        cleaned = _INNER_SECRET.sub("", _SECRET_ARGUMENT.sub("", value))
        return _IN_A_URL.sub("", cleaned if cleaned == value else cleaned.lstrip(","))
    return value
