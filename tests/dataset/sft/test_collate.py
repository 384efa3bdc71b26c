import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import riffle
from riffle import sft

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENIZER = SimpleNamespace(pad_token_id=0, eos_token_id=2)
PACKS = [[[5, 6, 7, 8], [9], [10, 11, 12]], [[13, 14], [15, 16, 17]]]
NO = -100
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
MORE = {
    "llama": {"intermediate_size": 16},
    "mixtral": {"intermediate_size": 16, "num_key_value_heads": 2},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "lfm2": {"intermediate_size": 16, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "roberta": {"intermediate_size": 16, "is_decoder": True},
}


def packed(documents, *without):
    ids = [token for document in documents for token in document]
    positions = [at for document in documents for at in range(len(document))]
    row = {"input_ids": ids, "labels": ids, "seq_lengths": list(map(len, documents)), "position_ids": positions}
    return {name: column for name, column in row.items() if name not in without}


ROWS = [packed(pack) for pack in PACKS]
PLAIN = [{"input_ids": ids, "labels": ids} for ids in PACKS[1]]


def collated(rows, **options):
    batch = sft.collate(TOKENIZER, **options)(rows)
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


def tiny(kind="llama", attention=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MORE.get(kind, {}), **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def test_a_packed_batch_has_the_edges_no_mask_and_padding_as_one_more_document():
    assert collated(ROWS) == {
        "input_ids": [[5, 6, 7, 8, 9, 10, 11, 12], [13, 14, 15, 16, 17, 0, 0, 0]],
        "labels": [[NO, 6, 7, 8, NO, NO, 11, 12], [NO, 14, NO, 16, 17, NO, NO, NO]],
        "position_ids": [[0, 1, 2, 3, 0, 0, 1, 2], [0, 1, 0, 1, 2, 0, 1, 2]],
        "seq_idx": [[0, 0, 0, 0, 1, 2, 2, 2], [3, 3, 4, 4, 4, 5, 5, 5]],
        "cu_seq_lens_q": [0, 4, 5, 8, 10, 13, 16],
        "cu_seq_lens_k": [0, 4, 5, 8, 10, 13, 16],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }
    batch = sft.collate(TOKENIZER)(ROWS)
    assert {batch[name].dtype for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")} == {torch.int32}
    assert {batch[name].dtype for name in ("input_ids", "labels", "position_ids")} == {torch.int64}


def test_flatten_gives_one_row_without_padding():
    assert collated([ROWS[0], *PLAIN], flatten=True) == collated([packed(PACKS[0] + PACKS[1])])


def padded(row, left, right):
    columns = {**row, "attention_mask": [1] * len(row["input_ids"])}
    return {name: v if name == "seq_lengths" else [0] * left + v + [0] * right for name, v in columns.items()}


FORMS = {
    "as Trainer leaves it": lambda pack: packed(pack, "seq_lengths"),
    "as TRL leaves it": lambda pack: packed(pack, "position_ids"),
    "without labels": lambda pack: packed(pack, "labels"),
    "arrays": lambda pack: {name: np.array(v, np.uint16) for name, v in packed(pack).items()},
    "tensors": lambda pack: {name: torch.tensor(v) for name, v in packed(pack).items()},
    "nulls": lambda pack: {**packed(pack), "attention_mask": None, "labels": None, "seq_lengths": None},
    "padded": lambda pack: padded(packed(pack), 0, 3),
    "padded on the left": lambda pack: padded(packed(pack, "seq_lengths"), 2, 0),
    "padding counted": lambda pack: {**padded(packed(pack), 0, 3), "seq_lengths": [*map(len, pack), 3, 0]},
    "positions from two": lambda pack: {**packed(pack), "position_ids": np.add(packed(pack)["position_ids"], 2)},
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_that_were_packed_elsewhere_keep_their_edges(form):
    rows = [FORMS[form](pack) for pack in PACKS]
    before = repr(rows)
    assert collated(rows) == collated(ROWS)
    assert repr(rows) == before


def test_a_first_document_may_go_on_from_the_row_before():
    assert collated([{"input_ids": [13, 14, 15, 16, 17], "position_ids": [7, 8, 0, 1, 2]}]) == collated(ROWS[1:])


def test_a_row_that_is_not_packed_is_one_document_among_packs_and_padded_as_ever_without_them():
    plain = {**PLAIN[0], "attention_mask": [1, 1], "seq_lengths": None, "position_ids": None}
    assert collated([ROWS[0], plain]) == collated([ROWS[0], packed([[13, 14]])])
    assert collated([{**plain, "position_ids": [0, 1]}, {**PLAIN[1], "attention_mask": None}]) == {
        "input_ids": [[13, 14, 0], [15, 16, 17]],
        "attention_mask": [[1, 1, 0], [1, 1, 1]],
        "labels": [[13, 14, NO], [15, 16, 17]],
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_lengths": [2, 2]}, "5 tokens, which its seq_lengths"),
        ({"seq_lengths": [6, -1]}, "5 tokens, which its seq_lengths"),
        ({"seq_lengths": [3, 2]}, "but its position_ids give"),
        ({"position_ids": [0, 1, 0]}, "5 input_ids, but position_ids"),
        ({"position_ids": [0, 1, 5, 0, 1]}, "go from 1 to 5"),
        ({"labels": [1]}, "5 input_ids, but labels"),
        ({"labels": None, "completion_mask": [0, 1, 0, 1, 1]}, "completion_mask but no labels"),
        ({"labels": None, "seq_lengths": None, "position_ids": None}, "needs input_ids and as many labels"),
    ],
)
def test_a_row_that_contradicts_itself_is_an_error(change, message):
    with pytest.raises(riffle.RiffleError, match=message):
        collated([ROWS[0], ROWS[1] | change])


@pytest.mark.parametrize(
    ("ids", "labels", "told", "expected"),
    [
        ([5, 6, 7, 8], [6, 2, 8, 2], None, [6, 2, 8, 2]),
        ([5, 5, 7, 7], [5, 2, 7, 7], None, [5, 2, 7, 7]),  # Only one EOS shows the shift.
        ([5, 5, 7, 7], [5, 5, 7, 7], None, [NO, 5, NO, 7]),
        ([5, 5, 7, 7], [5, 5, 7, 7], True, [5, 5, 7, 7]),
        ([5, 6, 7, 8], [6, 2, 8, 2], False, [NO, 2, NO, 2]),
        ([5, 6, 7, 8], [5, 9, 7, 8], None, [NO, 9, NO, 8]),  # As when noise was added to the ids.
        ([5, 6, 7, 8], None, True, [6, NO, 8, NO]),
    ],
)
def test_a_documents_first_label_stays_only_if_labels_are_shifted(ids, labels, told, expected):
    row = {"input_ids": ids, "labels": labels, "seq_lengths": [2, 2]}
    assert collated([row], shift_labels=told)["labels"] == [expected]


def test_a_row_without_labels_is_reported_when_flattened():
    with pytest.warns(sft.NoLabelsWarning, match="1 of the 3 rows"):
        collated([*PLAIN, {"input_ids": [5, 6], "labels": [5, NO]}], flatten=True)


def is_refused(model, **options):
    try:
        collated(ROWS, model=model, **options)
    except riffle.RefusedError as error:
        assert "cannot train on documents that share a row" in str(error)
        return True
    return False


def largest_error(model, batch, documents):
    """Between the logits in the batch, and those of the documents alone."""
    with torch.no_grad():
        together = model(**batch).logits[batch["input_ids"] != TOKENIZER.pad_token_id]
        alone = torch.cat([model(torch.as_tensor(document)[None]).logits[0] for document in documents])
    return float((together - alone).abs().max())


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "opt", "gpt_bigcode", "bloom", "mpt", "mamba", "roberta"])
def test_a_model_is_refused_exactly_if_its_documents_get_other_logits_than_alone(kind):
    model = tiny(kind)
    verdicts = [is_refused(model, flatten=flatten) for flatten in (False, True)]
    leaks = largest_error(model.eval(), sft.collate(TOKENIZER)(ROWS), PACKS[0] + PACKS[1]) > 1e-5
    assert [*verdicts, is_refused(model.bfloat16())] == [leaks] * 3


def test_a_model_that_leaks_is_refused_for_packs_and_flatten_only():
    collate = pickle.loads(pickle.dumps(sft.collate(TOKENIZER, model=tiny("bloom"))))
    assert list(collate(PLAIN)) == ["input_ids", "attention_mask", "labels"]
    with pytest.raises(riffle.RefusedError, match=r"BloomForCausalLM .* one document saw another.* not packed"):
        collate(ROWS)
    with pytest.raises(riffle.RefusedError, match="one document saw another"):
        sft.collate(TOKENIZER, model=tiny("bloom"), flatten=True)


def test_a_convolution_without_its_kernel_is_refused():
    with pytest.raises(riffle.RefusedError, match="on a GPU and has its kernels"):
        collated(ROWS, model=tiny("lfm2"))


class Recurrent(torch.nn.Module):
    """Like the kernels of linear attention, it heeds the edges only in a batch of one row."""

    def __init__(self, memory=1.0):
        super().__init__()
        self.embedding, self.memory = torch.nn.Embedding(64, 64), memory

    def forward(self, input_ids, cu_seq_lens_q=None, **_):
        states = self.embedding(input_ids)
        has_edges = cu_seq_lens_q is not None and len(states) == 1
        pieces = states.split(cu_seq_lens_q.diff().tolist(), 1) if has_edges else [states]
        noise = 0 * torch.rand(())
        return states + self.memory * torch.cat([piece.cumsum(1) for piece in pieces], 1) + noise


@pytest.mark.parametrize("memory", [1.0, 1e-6])
def test_flatten_is_named_where_it_mends_a_leak_however_faint(memory):
    model = Recurrent(memory).bfloat16()
    with pytest.raises(riffle.RefusedError, match="Pass flatten=True"):
        collated(ROWS, model=model)
    assert not is_refused(model, flatten=True)


def test_the_trial_leaves_the_model_as_it_was_and_keeps_nothing_of_it():
    model = Recurrent()
    model.embedding.eval()
    random_state = torch.get_rng_state()
    collate = sft.collate(TOKENIZER, model=model, flatten=True)
    assert (model.training, model.embedding.training) == (True, False)
    assert model.embedding.weight.grad is None and not model.embedding._forward_hooks
    assert torch.equal(torch.get_rng_state(), random_state)
    assert len(pickle.dumps(collate)) < 500


@pytest.mark.parametrize(("kind", "leaks"), [("gpt2", False), ("bloom", True)])
def test_a_model_is_tried_wrapped_frozen_checkpointed_and_with_gradients_off(kind, leaks):
    model = tiny(kind).requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with torch.inference_mode():
        assert is_refused(torch.nn.DataParallel(model)) == leaks


def test_a_model_that_cannot_be_tried_is_refused_with_the_reason():
    flash = tiny()
    flash.config._attn_implementation = "flash_attention_2"
    for model, reason in [
        (tiny().to("meta"), "meta device"),
        (flash, "Move the model to its GPU"),
        (Recurrent(memory=0.0), "do not depend on earlier tokens"),
        (torch.nn.Sequential(torch.nn.Embedding(64, 4)), "fails on a single document"),
        ("gpt2", "not a str"),
    ]:
        with pytest.raises(riffle.RefusedError, match=reason):
            sft.collate(TOKENIZER, model=model)


DOCUMENTS = [list(range(start, end)) for start, end in [(3, 9), (9, 10), (10, 14), (14, 17), (17, 24), (24, 27)]]


def rows_of(kind):
    """With the documents, or their pieces, in order. Each has ids of its own."""
    rows = riffle.load([{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in DOCUMENTS])
    if kind == "packs":
        return rows.pack(10)
    return rows.select_columns("input_ids").windows(8) if kind == "windows" else rows


def pieces_in(ids, kind):
    """Found from the ids, not from what the batch says of its edges."""
    starts = {document[0] for document in DOCUMENTS} | ({11, 19} if kind == "windows" else set())
    return np.split(ids, [at for at, token in enumerate(ids) if token in starts][1:])


def trainer_of(name, model, rows, collate, folder, **settings):
    pytest.importorskip("accelerate")
    quiet = {"report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
    settings = {"output_dir": folder, "num_train_epochs": 1, "learning_rate": 0.0, **quiet, **settings}
    if name == "Trainer":
        return transformers.Trainer(model, transformers.TrainingArguments(**settings), collate, rows)
    from tokenizers import Tokenizer, models

    trl = pytest.importorskip("trl")
    words = Tokenizer(models.WordLevel({"pad": 0, "bos": 1, "eos": 2}, "pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="eos")
    arguments = trl.SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True})
    return trl.SFTTrainer(model, arguments, collate, rows.to_hf(), processing_class=tokenizer)


@pytest.mark.filterwarnings("ignore::riffle.sft.NoLabelsWarning")  # Of the document that has one token.
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("trainer", ["loop", "Trainer", "TRL"])
@pytest.mark.parametrize(("kind", "flatten"), [("packs", False), ("windows", False), ("packs", True), ("rows", True)])
def test_each_document_gets_the_logits_that_it_gets_alone(kind, flatten, trainer, attention, tmp_path, cache):
    model, reference = (tiny("llama", attention, initializer_range=0.3) for _ in range(2))
    rows, collate = rows_of(kind), sft.collate(TOKENIZER, model=model, flatten=flatten)
    # TRL never builds the logits, so they are worked out from what the head is given in training.
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(ids[0]))
    model.model.norm.register_forward_hook(lambda _, __, states: seen.append(states.detach()))
    if trainer == "loop":
        loss = model(**next(iter(torch.utils.data.DataLoader(rows, 8, collate_fn=collate)))).loss.item()
    else:
        loss = trainer_of(trainer, model, rows, collate, tmp_path).train().training_loss

    ids, states = seen[0], seen[-1]
    real = ids != TOKENIZER.pad_token_id
    assert sorted(ids[real].tolist()) == list(range(3, 27))
    pieces = [torch.tensor(piece) for piece in pieces_in(ids[real].tolist(), kind)]
    alone = [reference(piece[None]).logits[0] for piece in pieces]
    torch.testing.assert_close(reference.lm_head(states[real]), torch.cat(alone), atol=1e-4, rtol=0)
    predicted, following = torch.cat([logits[:-1] for logits in alone]), torch.cat([piece[1:] for piece in pieces])
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(predicted, following).item(), abs=1e-4)


@pytest.mark.parametrize("kind", ["packs", "windows"])
def test_rows_that_trainer_strips_of_both_edges_are_refused_even_without_a_model(kind, tmp_path, cache):
    with pytest.raises(riffle.RefusedError, match="Trainer removed both"):
        trainer_of("Trainer", tiny("bloom"), rows_of(kind), sft.collate(TOKENIZER), tmp_path).train()


def test_a_model_that_leaks_is_refused_packs_that_went_through_to_hf(tmp_path, cache):
    collate = sft.collate(TOKENIZER, model=(model := tiny("bloom")))
    with pytest.raises(riffle.RefusedError, match="one document saw another"):
        trainer_of("Trainer", model, rows_of("packs").to_hf(), collate, tmp_path).train()


def test_a_model_that_leaks_trains_on_plain_rows(tmp_path):
    model = tiny("bloom")
    trainer = trainer_of("Trainer", model, riffle.load(PLAIN), sft.collate(TOKENIZER, model=model), tmp_path)
    assert trainer.train().global_step == 1
