"""Train a tiny language model for a few steps on token files, in either format.

    riffle tokenize examples/input work/tokens --tokenizer openai-community/gpt2
    python examples/train_tiny.py work/tokens

The model is small, so that this runs on a laptop. The way from files to batches is the same for a large one.
"""

import argparse
import itertools
from collections.abc import Iterator

import torch
from torch import nn

import riffle

WIDTH = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokens", help="a folder, glob or file that `riffle tokenize` wrote")
    parser.add_argument("--vocabulary", type=int, default=50257, help="as `riffle tokenize --json` reports it")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-2)
    return parser.parse_args()


class TinyModel(nn.Module):
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(length, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layer(self.tokens(ids) + self.positions.weight, mask, is_causal=True))


def packed_batches(documents: riffle.Dataset, rows: int, length: int) -> Iterator[torch.Tensor]:
    """Each document already ends in its end-of-text token, so they are joined and cut without padding."""
    epochs = (documents.shuffle(seed=epoch) for epoch in itertools.count())
    stream = (token for epoch in epochs for document in epoch for token in document["input_ids"])
    while True:
        yield torch.tensor(list(itertools.islice(stream, rows * length))).view(rows, length)


def main() -> None:
    options = parse_arguments()
    documents = riffle.load(options.tokens)
    if not len(documents) or "input_ids" not in documents.column_names:
        raise SystemExit(f"{options.tokens} has no tokenized documents. Give the output of `riffle tokenize`.")
    torch.manual_seed(0)
    model = TinyModel(options.vocabulary, options.length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    batches = packed_batches(documents, options.batch_size, options.length + 1)
    for step, batch in enumerate(itertools.islice(batches, options.steps), 1):
        if batch.max() >= options.vocabulary:
            raise SystemExit(f"{options.tokens} has the id {int(batch.max())}. Pass the tokenizer's --vocabulary.")
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
