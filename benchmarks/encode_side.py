"""One side of `encode_kinds`: python -m benchmarks.encode_side riffle|tokenizers TOKENIZER INPUT STEP.

It encodes every STEP-th page, and prints the version of `tokenizers`, the bytes for each second of processor time,
and a checksum of each page's ids.
"""

import json
import os
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers

_BATCH_DOCUMENTS = 1000


def _riffle(path: str):
    from riffle.annotators.models.source import find_model
    from riffle.annotators.tokens.encoder import TokenEncoder

    encoder = TokenEncoder(find_model(path, None, Path()), skips_offsets=True)
    return lambda texts: encoder.encode(pa.array(texts, pa.large_string())), lambda encoded: encoded.by_text()


def _tokenizers(path: str):
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    return lambda texts: encode(texts, add_special_tokens=False), lambda encodings: [one.ids for one in encodings]


def main(side: str, tokenizer: str, source: str, step: str) -> None:
    """Neither loading nor turning the ids into lists is timed."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    lines = [line for file in sorted(Path(source).iterdir()) for line in file.read_bytes().splitlines()]
    texts = [json.loads(line)["text"] for line in lines[:: int(step)]]
    (encode, ids_of), seconds, checksums = (_riffle if side == "riffle" else _tokenizers)(tokenizer), 0.0, []
    for start in range(0, len(texts), _BATCH_DOCUMENTS):
        before = time.process_time()
        encoded = encode(texts[start : start + _BATCH_DOCUMENTS])
        seconds += time.process_time() - before
        checksums += [zlib.crc32(np.array(ids, np.uint32)) for ids in ids_of(encoded)]
    print(json.dumps([tokenizers.__version__, sum(len(text.encode()) for text in texts) / seconds, checksums]))


if __name__ == "__main__":
    main(*sys.argv[1:])
