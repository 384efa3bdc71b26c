"""A list of domains: plain, or a hosts file, or the rules of an ad blocker.

It is kept as sorted hashes in the cache, which all processes of a machine map: 16 bytes a domain.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from riffle.errors import RefusedError
from riffle.formats.streams.compression import container_of
from riffle.formats.streams.text import Content, unicode_chunks
from riffle.steps.block.hosts import is_address, split_url
from riffle.storage.array_file import made_once
from riffle.storage.cache_folder import cache_folder
from riffle.storage.copies import local_copy
from riffle.storage.places import Place
from riffle.storage.stamps import remembered_checksum

# Raised when the same file may give other domains.
_VERSION = 1
_CHARACTERS_AT_ONCE = 1 << 20
# The large public lists have a few odd lines. More than this means that the file is something else.
_DOMAINS_FOR_AN_ODD_LINE = 1000
_MOST_ODD_LINES_NAMED = 20
# The usual lines, which need no closer look, in the first group. Any other line is in the second.
_LINE = re.compile(
    r"(?:0\.0\.0\.0[ \t]|127\.0\.0\.1[ \t]|\|\||\*?\.|https?://)?"
    r"((?!localhost\.)(?:[a-z0-9_-]+\.)+[a-z][a-z0-9-]*)[\^/]?\n|(.*)\n"
)
_COMMENT = re.compile(r"^(?:[#!;]|// |\[adblock).*|\s[#;].*|(?<!#)#[\w ][^#]*$")
_HEADER = re.compile(r"[\w \"'-]*(?:domain|host|url|site|name)[\w \"':-]*")
_HOSTS_LINE = re.compile(r"(?:[0-9]+(?:\.[0-9]+){3}|[0-9a-f]*:[0-9a-f:]+(?:%\w+)?|0)\s+(.+)")
_OWN_MACHINE = re.compile(r"local(?:host(?:\.localdomain)?)?|broadcasthost|ip6-\w+|0\.0\.0\.0")
_RULE = re.compile(r"\|\|(.*?)(?:\^\|?(?:\$(?:important|all|doc|document))?)?")
_WILDCARD = re.compile(r"^\*?\.")
_DOMAIN = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*")
_ADDRESS = re.compile(r"(?:(?:25[0-5]|2[0-4][0-9]|1?[0-9]{1,2})(?:\.|$)){4}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*")


@dataclass(frozen=True)
class DomainList:
    path: Path
    checksum: str

    @classmethod
    def at(cls, path: Place) -> "DomainList":
        try:
            return cls((copy := local_copy(path)).absolute(), remembered_checksum(copy))
        except OSError as error:
            raise RefusedError(f"Cannot read the list of domains {path} ({error.strerror}). Check the path.") from error

    def load(self) -> dict[str, NDArray[Any]]:
        return _mapped(self)

    def holds(self, hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        arrays = self.load()
        starts, ends = (arrays["high"].searchsorted(hashes[:, 0], side) for side in ("left", "right"))
        held = starts < ends
        # Among 10^11 pages, half of a hash could match by chance.
        held[held] = [hashes[at, 1] in arrays["low"][starts[at] : ends[at]] for at in np.flatnonzero(held)]
        return held

    def summary(self) -> dict[str, Any]:
        arrays = self.load()
        odd = {"lines_ignored": int(arrays["odd"]), "first_ignored": arrays["odd_lines"].tolist()}
        return {"file": self.path.name, "domains": len(arrays["high"]), **odd}


def hashed(domains: list[str]) -> NDArray[np.uint64]:
    """Two words for each."""
    return np.fromiter(map(xxh3_128_digest, map(str.encode, domains)), "S16", len(domains)).view("<u8").reshape(-1, 2)


@lru_cache(maxsize=256)
def _mapped(domains: DomainList) -> dict[str, NDArray[Any]]:
    return made_once(cache_folder("domains") / f"{domains.checksum}.v{_VERSION}", lambda: _hashed_list(domains))


def _hashed_list(domains: DomainList) -> dict[str, NDArray[Any]]:
    _require_as_planned(domains)
    entries = _Entries(domains.path)
    hashes = np.concatenate(list(map(hashed, entries)))
    _require_as_planned(domains)
    order = np.argsort(hashes[:, 0])
    high, low = hashes[order, 0], hashes[order, 1]
    del hashes, order
    is_new = np.append(True, (high[1:] != high[:-1]) | (low[1:] != low[:-1]))
    odd, odd_lines = np.array(entries.odd), np.array(entries.odd_lines, np.int64)
    return {"high": high[is_new], "low": low[is_new], "odd": odd, "odd_lines": odd_lines}


def _require_as_planned(domains: DomainList) -> None:
    if DomainList.at(domains.path) != domains:
        raise RefusedError(
            f"{domains.path} has changed since the job was planned. Put it back, or run the command again "
            "with --update."
        )


@dataclass
class _Entries:
    """Iterating gives the domains, some at a time, and ends in RefusedError if the file is no such list."""

    path: Path
    domains: int = 0
    odd: int = 0
    odd_lines: list[int] = field(default_factory=list)
    """The numbers of the first few."""
    _first_problem: str = ""

    def __iter__(self) -> Iterator[list[str]]:
        number = 0
        for text in self._texts():
            found = []
            for usual, other in _LINE.findall(text.lower()):
                number += 1
                if usual:
                    found.append(usual)
                else:
                    found += self._of_line(other, number, is_first=not (self.domains or found))
            self.domains += len(found)
            yield found
        if self.odd * _DOMAINS_FOR_AN_ODD_LINE > self.domains:
            others = f", and {self.odd - 1:,} more that name no domain" * (self.odd > 1)
            raise RefusedError(f"{self.path}, {self._first_problem}. Mend or remove that line{others}.")
        if not self.domains:
            raise RefusedError(f"{self.path} lists no domain. Put one on each line.")

    def _texts(self) -> Iterator[str]:
        """Of whole lines."""
        with open(self.path, "rb") as file:
            content = Content(unicode_chunks(file, container_of(file.peek())))
            stream = io.TextIOWrapper(content, "utf-8-sig", "replace")
            while text := stream.read(_CHARACTERS_AT_ONCE):
                yield (text + stream.readline()).removesuffix("\n") + "\n"
            if content.cut:
                raise RefusedError(f"{self.path}: {content.cut}.")

    def _of_line(self, line: str, number: int, is_first: bool) -> list[str]:
        # Files that were joined have a byte order mark each.
        entry = _COMMENT.sub("", line.replace("\ufeff", "").strip()).strip()
        if not entry or (is_first and _HEADER.fullmatch(entry)):
            return []
        names = hosts[1].split() if (hosts := _HOSTS_LINE.fullmatch(entry)) else [entry]
        try:
            return [_domain(name) for name in names if not _OWN_MACHINE.fullmatch(name)]
        except ValueError as problem:
            self.odd += 1
            self.odd_lines += [number] * (self.odd <= _MOST_ODD_LINES_NAMED)
            self._first_problem = self._first_problem or f"line {number}: {entry[:100]!r} {problem}"
            return []


def _domain(entry: str) -> str:
    entry = entry.rstrip(",")
    host, rest = split_url(rule[1] if (rule := _RULE.fullmatch(entry)) else entry)
    domain = _WILDCARD.sub("", host)
    if "\ufffd" in entry:
        raise ValueError("is not UTF-8")
    if "@" in entry and "//" not in entry:
        raise ValueError("is no domain")
    if not (_ADDRESS if is_address(domain) else _DOMAIN).fullmatch(domain) or rest[:1] not in "/\\?":
        raise ValueError("is no domain")
    if rest.strip("/\\"):
        raise ValueError(f"has a path, but only all of {domain} can be blocked")
    # A stray "com" would drop half of the web.
    if "." not in host and not is_address(host):
        raise ValueError(f"is one word; a whole top-level domain is written *.{domain}")
    return domain
