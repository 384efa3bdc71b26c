"""Fine-tune a tiny model on SQuAD. The first step starts at once: rows are tokenized as the loader asks for them.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune_squad.py squad.jsonl.gz

The model is random and small, so that this runs on a laptop. For real use, load one with `from_pretrained`.
"""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import riffle


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file, folder or glob of rows with context, question and answers")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4, help="rows for each rank")
    parser.add_argument("--workers", type=int, default=2, help="loader workers for each rank")
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    return parser.parse_args()


def tiny_model(vocabulary_size: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary_size, tie_word_embeddings=True, use_cache=False, **sizes))


def batches_without_end(loader: DataLoader, sampler: riffle.Sampler):
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def main() -> None:
    options = parse_arguments()
    if "RANK" not in os.environ:
        raise SystemExit("Start this script with torchrun; --help shows how.")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    # Every rank runs the same lines. None goes first, and none waits for a pass over the data.
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    squad = riffle.load(options.data)
    if not len(squad):
        raise SystemExit(f"{options.data} has no rows.")
    to_tokens = riffle.sft.completion(
        tokenizer,
        prompt="Context: {context} Question: {question} Answer: ",
        completion="{answers[text][0]}",
        max_length=options.max_length,
    )
    dataset = squad.map(to_tokens, remove_columns=squad.column_names)
    sampler = riffle.Sampler(dataset, seed=0)
    loader = DataLoader(
        dataset,
        batch_size=options.batch_size,
        sampler=sampler,
        num_workers=options.workers,
        collate_fn=riffle.sft.collate(tokenizer),
    )

    model = DistributedDataParallel(tiny_model(len(tokenizer)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    for step, batch in enumerate(itertools.islice(batches_without_end(loader, sampler), options.steps), start=1):
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        # Dividing by the labels of all ranks weighs each token alike, wherever it landed.
        labels = (batch["labels"][:, 1:] != -100).sum()
        dist.all_reduce(labels)
        loss = model(**batch, num_items_in_batch=labels.clamp(min=1)).loss
        (loss * dist.get_world_size()).backward()  # The gradients are averaged over the ranks.
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total.item():.4f}", flush=True)

    if dist.get_rank() == 0:
        print(f"{dataset.cache_info().rows_cached:,} of {len(dataset):,} rows are tokenized and cached")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
