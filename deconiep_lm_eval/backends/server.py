"""The client of an OpenAI-style completions endpoint. It retries within bounds, and keeps the key out of errors."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import requests
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.errors import DeconIEPError, did_you_mean

log = logging.getLogger(__name__)

T = TypeVar("T")
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0
_REMEDIES = {
    401: "Set OPENAI_API_KEY to its key.",
    403: "Set OPENAI_API_KEY to its key.",
    404: "Check that base_url= ends in /v1/completions, and that model= is the name that it serves.",
}
_OTHER_REMEDY = "It must take token ids, echo and logprobs. If its context is too short, add max_length=."


class ServerArguments(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """The client's settings, named as in `local-completions`. As there, `max_retries` counts the first attempt."""

    base_url: Annotated[str, Field(pattern=r"^https?://")]
    model: str
    num_concurrent: PositiveInt = 4
    max_retries: PositiveInt = 6
    timeout: PositiveFloat = 300
    batch_size: PositiveInt = 1
    seed: int = 1234
    auth_token: str | None = None
    api_key: str | None = None
    header: dict[str, str] | None = None
    verify_certificate: bool = True
    ca_cert_path: str | None = None

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> "ServerArguments":
        try:
            return cls(**arguments)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            problem = f"{name}= is wrong: {fault['msg']}."
            if name == "base_url":
                problem = "it needs base_url=http://HOST:PORT/v1/completions, in that model's own arguments."
            elif fault["type"] == "extra_forbidden":
                problem = f"it takes no argument '{name}'. Remove it.{did_you_mean(name, cls.model_fields)}"
            raise DeconIEPError(f"'{arguments['model']}' is to run on local-completions, but {problem}") from None


class TransientError(Exception):
    """A failure that a retry may get past. `wait` is the pause that the server asked for, in seconds."""

    def __init__(self, what: str, wait: float | None = None) -> None:
        super().__init__(what)
        self.wait = wait


class Server:
    def __init__(self, arguments: ServerArguments) -> None:
        self._arguments, self.name = arguments, f"The server {without_secrets(arguments.base_url)}"
        key = (arguments.auth_token or arguments.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        self._headers = arguments.header or ({"Authorization": f"Bearer {key}"} if key else {})

    def ask(self, payload: dict[str, Any], parse: Callable[[list[Any]], T]) -> T:
        """Post `payload`, and return `parse` of its prompts' choices. `parse` may raise `TransientError` to retry."""
        attempts = self._arguments.max_retries
        retrying = Retrying(
            stop=stop_after_attempt(attempts),
            wait=_pause,
            retry=retry_if_exception_type(TransientError),
            before_sleep=lambda state: log.warning(f"{self.name} {_fault_of(state)}. Trying again."),
            reraise=True,
        )
        try:
            return retrying(self._attempt, payload, parse)
        except TransientError as fault:
            raise DeconIEPError(
                f"{self.name} {fault}, at attempt {attempts} of {attempts}. Check it, or change timeout=, "
                "max_retries= or num_concurrent=. Finished work is kept: repeat the command to go on."
            ) from None

    def _attempt(self, payload: dict[str, Any], parse: Callable[[list[Any]], T]) -> T:
        settings = self._arguments
        try:
            reply = requests.post(
                settings.base_url,
                json={"model": settings.model, **payload},
                headers=self._headers,
                timeout=settings.timeout,
                verify=settings.verify_certificate and (settings.ca_cert_path or True),
                allow_redirects=False,  # They would take the items elsewhere.
            )
        except requests.RequestException as error:  # Its text may hold the headers.
            raise TransientError(f"did not answer ({type(error).__name__})") from None
        status = reply.status_code
        if status in (408, 429) or status >= 500:
            retry_after = reply.headers.get("Retry-After", "")
            raise TransientError(f"returned {status}", float(retry_after) if retry_after.isdecimal() else None)
        if status != 200:
            detail = "" if status in (401, 403) else f" ({self._without_key(reply.text)[:300]})"
            raise DeconIEPError(f"{self.name} returned {status}{detail}. {_REMEDIES.get(status, _OTHER_REMEDY)}")
        try:
            choices = {choice["index"]: choice for choice in reply.json()["choices"]}
            return parse([choices[index] for index in range(len(payload["prompt"]))])
        except DeconIEPError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TransientError("sent a short or garbled reply") from None

    def _without_key(self, text: str) -> str:
        for value in filter(str.strip, self._headers.values()):
            text = text.replace(value.split()[-1], "…")
        return str(without_secrets(" ".join(text.split())))


def _fault_of(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


def _pause(state: RetryCallState) -> float:
    requested = _fault_of(state).wait
    return float(min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** (state.attempt_number - 1) if requested is None else requested))
