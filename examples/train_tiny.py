"""Pretrain a tiny model on windows of token files, in either format, in a mixture of two stages.

    riffle tokenize examples/input work/tokens --tokenizer openai-community/gpt2
    python examples/train_tiny.py work/tokens
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_tiny.py work/tokens

The model and the loop are in loop.py. The way from files to batches is the same for a large model.
"""

import loop
from transformers import AutoTokenizer

import riffle


def main() -> None:
    parser = loop.argument_parser(__doc__, tokenizer="openai-community/gpt2")
    parser.add_argument("tokens", help="a folder, glob or file that `riffle tokenize` wrote")
    parser.add_argument("--best", help="token files that the last stage favours; by default, a fifth of the others")
    parser.add_argument("--length", type=int, default=64, help="tokens in a window")
    options, device = parser.parse_args(), loop.start()
    if options.steps < 2:
        parser.error("two stages need at least two --steps")

    web = riffle.load(options.tokens).windows(options.length)
    if options.best:
        best = riffle.load(options.best).windows(options.length)
    else:
        web, best = web.train_test_split(test_size=0.2, seed=0).values()
    rows_a_step, late_steps = options.batch_size * loop.WORLD_SIZE, max(options.steps // 5, 1)
    stages = [
        {"size": (options.steps - late_steps) * rows_a_step, "shares": {"web": 0.9, "best": 0.1}},
        {"size": late_steps * rows_a_step, "shares": {"web": 0.5, "best": 0.5}},
    ]
    plan = riffle.mix({"web": web, "best": best}, stages=stages, seed=0)
    loop.say(plan)

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    model = loop.tiny_model(len(tokenizer), device)
    # Each stage is shuffled already. Another shuffle would mix the two.
    sampler = riffle.Sampler(plan, shuffle=False)
    loop.train(model, plan, sampler, riffle.sft.collate(tokenizer, model=model), options)


if __name__ == "__main__":
    main()
