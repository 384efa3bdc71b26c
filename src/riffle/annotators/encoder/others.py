"""Any other sequence classifier, through transformers, in padded batches of similar lengths."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from riffle.annotators.encoder.device import Device
from riffle.annotators.encoder.prefixes import Ids
from riffle.errors import RefusedError

# In others, such as XLNet or FNet, padding changes the scores. They get one document at a time.
_IGNORE_PADDING = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet"),
    *("roberta", "xlm-roberta", "gemma", "gemma2", "gpt2", "llama", "mistral", "qwen2", "qwen3"),
}


def load_checked(folder: Path, device: Device) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=getattr(torch, device.dtype),
            local_files_only=True,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise RefusedError(
            f"transformers cannot load {folder} as a sequence classifier ({cause}). riffle runs no code that comes "
            "with a model; if this one needs some, call it from a `python` annotator."
        ) from error
    # transformers would fill the gaps with random numbers.
    for kind, problem in (("missing_keys", "lacks the"), ("unexpected_keys", "has the unknown")):
        if loading[kind]:
            raise RefusedError(
                f"The model {folder} {problem} weight {min(loading[kind])} ({len(loading[kind])} in all). "
                "Give a sequence classifier whose weights match its config.json."
            )
    return model.to(device.kind).eval()


class TransformersNetwork:
    def __init__(self, folder: Path, device: Device) -> None:
        self._model = load_checked(folder, device)
        config = self._model.config
        self._padding = getattr(config, "pad_token_id", None) if config.model_type in _IGNORE_PADDING else None

    def cost(self, longest: int, tokens: int, documents: int) -> int:
        return longest * documents

    @torch.inference_mode()
    def logits(self, documents: Sequence[Ids]) -> Tensor:
        if self._padding is None and len(documents) > 1:
            return torch.cat([self.logits([ids]) for ids in documents])
        rows = [torch.from_numpy(ids) for ids in documents]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._padding or 0)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        device = self._model.device
        return self._model(input_ids=ids.to(device), attention_mask=mask.to(device, torch.long)).logits.float()
