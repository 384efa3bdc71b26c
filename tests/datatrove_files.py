"""Token files as datatrove writes them."""

import pytest
from helpers import EXAMPLE_TEXTS

TEXTS = [" ".join(text.split()) for text in EXAMPLE_TEXTS]


def write_with_datatrove(folder, *, megatron=False, unused_words=0, **options):
    """The file of ids for TEXTS, the tokenizer's file, and the ids that `tokenizers` gives each text."""
    tokens = pytest.importorskip("datatrove.pipeline.tokens")
    from datatrove.data import Document
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", *(f"unused{n}" for n in range(unused_words)), *sorted(set(" ".join(TEXTS).split()))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<eos>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(name := str(folder / ".a|b-tokenizer"))
    step = tokens.MegatronDocumentTokenizer if megatron else tokens.DocumentTokenizer
    options = options if megatron else {"shuffle_documents": False, **options}
    documents = (Document(text, str(number)) for number, text in enumerate(TEXTS))
    step(str(folder), tokenizer_name_or_path=name, eos_token="<eos>", **options).run(documents)
    (path,) = folder.glob("*.bin" if megatron else "*.ds")
    return path, name, [tokenizer.encode(text + " <eos>").ids for text in TEXTS]
