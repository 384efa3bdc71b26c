"""A tokenizer as the `tokenizers` library runs it, before or after its version 1."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from riffle.annotators.models import ModelFile
from riffle.errors import RefusedError

Encode = Callable[[str, bool], Any]
"""From a text, and whether to add special tokens, to an `Encoding`."""


@lru_cache(maxsize=4)
def load_reference(model: ModelFile) -> Encode:
    import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(model.path))
        # A count is of the whole text, whatever limits the file stores.
        if hasattr(tokenizer, "compile"):  # From version 1.
            tokenizer.truncation = tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
    except Exception as error:  # Before version 1 the library raises the bare type.
        raise RefusedError(f"{model.path} is not a usable tokenizer ({error}). Give a tokenizer.json.") from error
    return lambda text, special: tokenizer.encode(text, add_special_tokens=special)
