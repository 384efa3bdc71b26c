"""The length of each text's default encoding."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.models.files import ModelFile
from riffle.annotators.tokens.encoder import TokenEncoder
from riffle.annotators.tokens.reference import load_reference


class TokenCounter(TokenEncoder):
    def __init__(self, model: ModelFile) -> None:
        super().__init__(model)
        self._special_tokens = len(load_reference(model)("", True))

    def count(self, texts: pa.Array) -> NDArray[np.int64]:
        return self.encode(texts).lengths + self._special_tokens
