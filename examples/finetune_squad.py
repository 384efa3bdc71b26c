"""Fine-tune a tiny model on SQuAD. The first step starts at once: rows are tokenized as the loader asks for them.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune_squad.py squad.jsonl.gz

The model and the loop are in loop.py.
"""

import loop
from transformers import AutoTokenizer

import riffle


def main() -> None:
    parser = loop.argument_parser(__doc__, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("data", help="a file, folder or glob of rows with context, question and answers")
    parser.add_argument("--max-length", type=int, default=1024)
    options, device = parser.parse_args(), loop.start()

    # Every rank runs the same lines. None goes first, and none waits for a pass over the data.
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    squad = riffle.load(options.data)
    to_tokens = riffle.sft.completion(
        tokenizer,
        prompt="Context: {context} Question: {question} Answer: ",
        completion="{answers[text][0]}",
        max_length=options.max_length,
    )
    dataset = squad.map(to_tokens, remove_columns=squad.column_names)

    model = loop.tiny_model(len(tokenizer), device)
    loop.train(model, dataset, riffle.Sampler(dataset, seed=0), riffle.sft.collate(tokenizer), options)
    loop.say(f"{dataset.cache_info().rows_cached:,} of {len(dataset):,} rows are tokenized and cached")


if __name__ == "__main__":
    main()
