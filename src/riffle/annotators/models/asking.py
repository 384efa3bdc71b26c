"""Ask the Hugging Face Hub, and tell an error that it gives from a machine that cannot reach it."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from riffle.storage.remote.hub_requests import pause_asked_for

_Answer = TypeVar("_Answer")

_PAUSES = (1, 2, 4, 8, 8)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since the client has changed its HTTP library twice.
_NO_CONNECTION = {"ConnectError", "ConnectTimeout", "ConnectionError", "ProxyError"}
_BROKEN_OFF = {"Timeout", "TransportError"}


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def is_unreachable(error: BaseException) -> bool:
    return _is_among(error, _NO_CONNECTION)


def ask(request: Callable[[], _Answer]) -> _Answer:
    """A busy Hub is asked again. Raises what the client does: many types, some from its HTTP library."""
    for tries, seconds in enumerate(_PAUSES):
        try:
            return request()
        except Exception as error:
            if is_unreachable(error):
                may_pass = not tries and not is_offline()  # Many nodes have no network, and should not wait for one.
            else:
                may_pass = http_status(error) in _PASSING_STATUSES or _is_among(error, _BROKEN_OFF)
            if not may_pass:
                raise
            time.sleep(pause_asked_for(getattr(getattr(error, "response", None), "headers", {}), seconds))
    return request()


def cause_of(error: BaseException) -> str:
    """Without addresses, which may hold a password or a signature."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is set"
    if status := http_status(error):
        return f"it answered with the status {status}"
    first = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".:")
    return re.sub(r"\w+://\S+|/\S*\?\S+", "its address", first)


def _is_among(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
