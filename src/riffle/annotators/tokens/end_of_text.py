"""Find the tokens that open and end a document."""

import re
from pathlib import Path
from typing import Any

import msgspec

from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.source import ModelSource
from riffle.annotators.tokens.reference import special_ids, special_tokens, token_ids
from riffle.errors import RefusedError
from riffle.phrases import suggestion

_CONFIGS = ("tokenizer_config.json", "config.json", "special_tokens_map.json")
_WELL_KNOWN = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS_TOKEN>", "<｜end▁of▁sentence｜>")
# The config of a chat model may name one of these instead.
_ENDS_A_TURN = re.compile(r"im_end|turn|utterance|role_end|^\W+(eo[tm](_id)?|end|end_message|user)\W+$", re.IGNORECASE)
_MOST_LISTED = 8


def end_of_text(source: ModelSource, model: ModelFile, chosen: str | None) -> tuple[str, int]:
    """The token and its id. `chosen` is the user's."""
    ids, special = token_ids(model), special_tokens(model)
    listed = f" Its special tokens include {', '.join(special[:_MOST_LISTED])}." if special else ""
    if chosen is not None:
        if chosen not in ids:
            hint = suggestion(str(chosen), special, 0.6) or listed
            raise RefusedError(f"--eos {chosen!r} is not a token of {source.name}. Give a token, not an id.{hint}")
        return chosen, ids[chosen]
    token = _configured(source, ids)
    known = (
        [token] if token and not _ENDS_A_TURN.search(token) else [token for token in special if token in _WELL_KNOWN]
    )
    if len(known) != 1:
        problem = f"could end a text with {' or '.join(known)}" if known else "names no end-of-text token"
        raise RefusedError(f"The tokenizer {source.name} {problem}. Choose one with --eos TOKEN.{listed}")
    return known[0], ids[known[0]]


def start_of_text(source: ModelSource, model: ModelFile) -> list[int]:
    """What the tokenizer puts before a text. An older one has that in its config alone."""
    if (ids := special_ids(model)[0]) or _is_bare(source):
        return ids
    _, config = _read(source, _CONFIGS[0], "whether a token opens each text", "--no-bos")
    token = config.bos_token.get("content") if isinstance(config.bos_token, dict) else config.bos_token
    return [token_ids(model)[str(token)]] if config.add_bos_token and token in token_ids(model) else []


def fetch_configs(source: ModelSource) -> None:
    """So that both tokens can be found without a connection."""
    for name in () if source.local else _CONFIGS:
        source.at_hand(name)


def _is_bare(source: ModelSource) -> bool:
    return bool(source.local and source.local.is_file())


def _configured(source: ModelSource, ids: dict[str, int]) -> str | None:
    for name in () if _is_bare(source) else _CONFIGS:
        path, config = _read(source, name, "which token ends a text", "--eos TOKEN")
        if (token := config.token(ids)) in ids:
            return token
        if token is not None:
            raise RefusedError(f"{path} ends a text with {token}, which tokenizer.json lacks. Pass --eos TOKEN.")
    return None


def _read(source: ModelSource, name: str, question: str, option: str) -> tuple[Path | None, "_Config"]:
    """To go on without a file that may exist would give other ids than a run that has it."""
    try:
        path = source.optional(name)
    except RefusedError as error:
        raise RefusedError(f"{error} {name} may say {question}; {option} does without it.") from error
    try:
        return path, msgspec.json.decode(path.read_bytes(), type=_Config) if path else _Config()
    except (OSError, msgspec.DecodeError) as error:
        raise RefusedError(f"Cannot read {path} ({error}). Mend it, or pass {option}.") from error


class _Config(msgspec.Struct):
    add_bos_token: bool | None = None
    bos_token: str | dict[str, Any] | None = None
    eos_token: str | dict[str, Any] | None = None
    eos_token_id: int | list[int] | None = None
    """Several ids tell where to stop generating, and not which one ends a document."""

    def token(self, ids: dict[str, int]) -> str | None:
        named = self.eos_token.get("content") if isinstance(self.eos_token, dict) else self.eos_token
        if named or not isinstance(self.eos_token_id, int):
            return named or None
        return next((token for token, id in ids.items() if id == self.eos_token_id), f"the id {self.eos_token_id}")
