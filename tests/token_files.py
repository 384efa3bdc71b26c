"""A tokenizer that loads at once, and token files as Megatron's own code reads them."""

import warnings

import pytest
from helpers import EXAMPLE_TEXTS, snapshot, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", *sorted(set(" ".join(EXAMPLE_TEXTS).split()))]


def megatron(module="indexed_dataset"):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It names each GPU library that is absent.
        return pytest.importorskip(f"megatron.core.datasets.{module}")


def read_with_megatron(folder):
    """Through data_path.txt, as --data-args-path reads it."""
    prefixes, weights = megatron("utils").get_blend_from_list((folder / "data_path.txt").read_text().split())
    assert prefixes == sorted(str(path.with_suffix("")) for path in folder.rglob("*.bin"))
    datasets = [megatron().IndexedDataset(prefix) for prefix in prefixes]
    assert weights == [dataset.sequence_lengths.sum() for dataset in datasets]
    assert all(dataset.document_indices.tolist() == list(range(len(dataset) + 1)) for dataset in datasets)
    return [dataset[number].tolist() for dataset in datasets for number in range(len(dataset))]


def expected(path, texts, eos="</s>"):
    oracle = Tokenizer.from_file(str(path))
    oracle.encode_special_tokens = True
    start = [number for number in [oracle.token_to_id("[CLS]")] if number in oracle.encode("").ids]
    return [[*start, *oracle.encode(text, add_special_tokens=False).ids, oracle.token_to_id(eos)] for text in texts]


def write_texts(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def write_tokenizer(path, special=("</s>",), size=None):
    words = WORDS + [f"unused{n}" for n in range(size - len(WORDS) - len(special) if size else 0)]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(special))
    path.parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path))
    return path


def token_files(folder):
    """data_path.txt names the folder."""
    return {name: data.replace(bytes(folder), b"OUTPUT") for name, data in snapshot(folder).items()}
