"""The model and the training loop that the examples share, in plain PyTorch, under torchrun or in one process.

The model is random and small, so that they run on a laptop. For real use, load one with `from_pretrained`.
"""

import argparse
import atexit
import itertools
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import riffle

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


def argument_parser(description: str, tokenizer: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default=tokenizer, help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4, help="rows for each rank")
    parser.add_argument("--workers", type=int, default=2, help="loader workers for each rank")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    return parser


def start() -> torch.device:
    """Join the other ranks, and give this one's device: a GPU if each rank can have one."""
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if WORLD_SIZE > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


def say(line: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(line, flush=True)


def tiny_model(vocabulary_size: int, device: torch.device) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocabulary_size, tie_word_embeddings=True, use_cache=False, **sizes)
    return LlamaForCausalLM(config).to(device)


def batches_without_end(loader: DataLoader, sampler: riffle.Sampler) -> Iterator[dict]:
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def summed_over_ranks(value: torch.Tensor) -> torch.Tensor:
    total = value.detach().clone()
    if WORLD_SIZE > 1:
        dist.all_reduce(total)
    return total


def train(
    model: LlamaForCausalLM,
    dataset: riffle.Dataset,
    sampler: riffle.Sampler,
    collate: Callable,
    options: argparse.Namespace,
) -> None:
    if not len(dataset):
        raise SystemExit("There are no rows to train on.")
    loader = DataLoader(dataset, options.batch_size, sampler=sampler, num_workers=options.workers, collate_fn=collate)
    parallel = DistributedDataParallel(model) if WORLD_SIZE > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    for step, batch in enumerate(itertools.islice(batches_without_end(loader, sampler), options.steps), start=1):
        if (highest := int(batch["input_ids"].max())) >= model.config.vocab_size:
            raise SystemExit(f"The data has the id {highest}. Pass the --tokenizer that made it.")
        # A packed batch has plain values too, such as use_cache.
        batch = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in batch.items()}
        # Dividing by the labels of all ranks weighs each token alike, wherever it landed.
        labels = summed_over_ranks((batch["labels"][:, 1:] != -100).sum())
        loss = parallel(**batch, num_items_in_batch=labels.clamp(min=1)).loss
        (loss * WORLD_SIZE).backward()  # The gradients are averaged over the ranks.
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {summed_over_ranks(loss).item():.4f}")
