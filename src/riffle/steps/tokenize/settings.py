"""What decides the token files, with the tokenizer found and checked."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.source import open_model
from riffle.annotators.tokens.end_of_text import end_of_text, start_of_text
from riffle.annotators.tokens.reference import vocabulary_size
from riffle.errors import RefusedError, require_choice
from riffle.formats.tokens.write import WRITERS, id_width
from riffle.storage.remote.stores import is_address

FORMATS = tuple(WRITERS)

_LAYOUT_VERSIONS = {"megatron": 3, "datatrove": 2}


@dataclass(frozen=True, kw_only=True)
class TokenizeSettings:
    model: ModelFile
    name: str
    """Finds the tokenizer again from any folder. It changes no id, so the plan leaves it out."""
    format: str
    bos_ids: tuple[int, ...]
    eos: str
    eos_id: int
    vocabulary: int
    text_field: str

    @property
    def width(self) -> int:
        return id_width(self.vocabulary)

    @property
    def is_joined(self) -> bool:
        """datatrove opens its files as it reads them, so their number does no harm."""
        return self.format == "megatron"

    def describe(self) -> dict[str, Any]:
        return {
            "--tokenizer": f"checksum {self.model.checksum[:16]}",
            "--format": self.format,
            **({"ids before a document": self.bos_ids} if self.bos_ids else {}),
            "--eos": self.eos,
            "--text-field": self.text_field,
            "token layout version": _LAYOUT_VERSIONS[self.format],
        }


def settle_tokenizer(
    tokenizer: str | os.PathLike[str] | None,
    format: str,
    bos: bool,
    eos: str | None,
    text_field: str,
    folder: Path = Path(),
) -> TokenizeSettings:
    """Makes every refusal that does not depend on the input, and downloads what is missing."""
    require_choice("The format of token files", format, FORMATS)
    if not tokenizer:
        raise RefusedError("Token files need --tokenizer: a Hub id such as openai-community/gpt2, or a path.")
    source = open_model(os.fspath(tokenizer), folder)
    model = source.identified(source.single_file("tokenizer.json"))
    token, token_id = end_of_text(source, model, eos)
    return TokenizeSettings(
        model=model,
        name=os.path.abspath(source.local) if source.local and not is_address(source.name) else source.name,
        format=format,
        bos_ids=tuple(start_of_text(source, model)) if bos else (),
        eos=token,
        eos_id=token_id,
        vocabulary=vocabulary_size(model),
        text_field=text_field,
    )
