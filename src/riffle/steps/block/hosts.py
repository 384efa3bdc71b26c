"""The host of a URL, read as a browser would, in one spelling."""

import contextlib
import ipaddress
import re
import socket
import stringprep
import unicodedata
from urllib.parse import unquote

_LONGEST_DOMAIN, _LONGEST_LABEL = 253, 63
_URL = re.compile(
    r"(?:https?:[/\\]*|(?:[a-z][a-z0-9+.-]*:)?[/\\]{2})?(?:[^/\\?#]*@)?"
    r"(?P<host>\[[^\]]*\]|(?:[0-9a-f]*:){2}[0-9a-f:.]*$|[^/\\?#:\s]*)(?::\d*)?",
    re.IGNORECASE,
)
_ENDS_IN_NUMBER = re.compile(r"\.(?:[0-9]+|0x[0-9a-f]*)$")


def split_url(url: str) -> tuple[str, str]:
    """Its host, in lower case and punycode, and what follows the port. The host is empty if there is none."""
    url = url.strip().strip("\ufeff<>\"'")
    found = _URL.match(url)
    assert found
    return _spelled(found["host"]), url[found.end() :]


def is_address(host: str) -> bool:
    return ":" in host or bool(_ENDS_IN_NUMBER.search(f".{host}"))


def domains_of(host: str) -> list[str]:
    """Those that it belongs to, itself first."""
    if is_address(host):
        return [host]
    labels = host[-_LONGEST_DOMAIN - 1 :].split(".")
    return [".".join(labels[start:]) for start in range(len(host) > _LONGEST_DOMAIN, len(labels))]


def _spelled(host: str) -> str:
    host = unquote(host)
    host = (host.lower() if host.isascii() else _in_punycode(host)).rstrip(".")
    if is_address(host):
        with contextlib.suppress(OSError, ValueError):
            if ":" not in host:
                return socket.inet_ntoa(socket.inet_aton(host))
            address = ipaddress.IPv6Address(host.strip("[]"))
            return str(address.ipv4_mapped or address)
    return host


def _in_punycode(host: str) -> str:
    """Python's own codec follows the rules of 2003, by which straße.de is strasse.de."""
    # Letter by letter, since `lower` spells a sigma by its place in the word.
    plain = "".join(own.lower() for own in unicodedata.normalize("NFKC", host) if not stringprep.in_table_b1(own))
    return ".".join(
        label if label.isascii() or len(label) > _LONGEST_LABEL else f"xn--{label.encode('punycode').decode()}"
        for label in plain.replace("。", ".").split(".")
    )
