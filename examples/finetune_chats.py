"""Fine-tune a tiny model on packed chats. The first launch tokenizes them all, in one pass that the ranks share.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune_chats.py chats.jsonl

The model and the loop are in loop.py.
"""

import loop
from transformers import AutoTokenizer

import riffle


def main() -> None:
    parser = loop.argument_parser(__doc__, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("data", help="a file, folder or glob of rows with messages or conversations")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a pack; a longer chat is cut")
    options, device = parser.parse_args(), loop.start()

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    chats = riffle.load(options.data)
    to_tokens = riffle.sft.chat(tokenizer, max_length=options.length)
    packs = chats.map(to_tokens, remove_columns=chats.column_names).pack(options.length, seed=0)
    loop.say(f"{len(chats):,} chats in {len(packs):,} packs")

    model = loop.tiny_model(len(tokenizer), device)
    collate = riffle.sft.collate(tokenizer, model=model)  # It refuses a model whose chats would see each other.
    loop.train(model, packs, riffle.Sampler(packs, seed=0), collate, options)


if __name__ == "__main__":
    main()
