"""datatrove's DocumentTokenizer as a command: python -m benchmarks.tokenize_peer INPUT OUTPUT TOKENIZER EOS."""

import os
import sys

_BATCH_DOCUMENTS = 1000


def main(source: str, output: str, tokenizer: str, eos: str) -> None:
    """One process a core, and no shuffle. Threads in one process, or other batch sizes, are no faster."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    step = DocumentTokenizer(
        f"{output}/tokens", tokenizer, eos_token=eos, shuffle_documents=False, batch_size=_BATCH_DOCUMENTS
    )
    cores = len(os.sched_getaffinity(0))
    pipeline = [JsonlReader(source), step]
    LocalPipelineExecutor(pipeline, tasks=cores, logging_dir=f"{output}/logs", start_method="fork").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
