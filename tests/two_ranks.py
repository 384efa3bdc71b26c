"""Run under torchrun. Trains a tiny model under each trainer, and writes down what this rank saw."""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import lightning
import torch
import transformers
import trl
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import riffle

ROWS, BATCH, EPOCHS = 24, 2, 3
STOP = 8  # Steps, of which an epoch has six.
FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
TOKENIZER = transformers.AutoTokenizer.from_pretrained(FOLDER / "tokenizer")
DATASET = riffle.load([{"n": n} for n in range(ROWS)]).map(lambda row: {"x": float(row["n"])})


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, n, x):
        self.seen += n.tolist()
        return {"loss": self.line(x.float()[:, None]).tanh().mean()}


def loop(model, loader, sampler, save, stops):
    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for step, batch in enumerate(loader, 1):
            model(**batch)["loss"].backward()
            if stops and epoch * len(loader) + step == STOP:
                return save()


def plain(stops, state):
    model, sampler = Model(), riffle.Sampler(DATASET)
    if state:
        sampler.load_state_dict(state)
    loader = DataLoader(DATASET, BATCH, sampler=sampler, num_workers=1)
    return model, loop(torch.nn.parallel.DistributedDataParallel(model), loader, sampler, sampler.state_dict, stops)


def stateful(stops, state):
    model, sampler = Model(), riffle.Sampler(DATASET)
    loader = StatefulDataLoader(DATASET, BATCH, sampler=sampler, num_workers=1)
    if state:
        loader.load_state_dict(state[0])
        sampler.set_epoch(state[1])
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    return model, loop(parallel, loader, sampler, lambda: (loader.state_dict(), sampler.epoch), stops)


def accelerated(stops, state):
    model, sampler = Model(), riffle.Sampler(DATASET)
    if state:
        sampler.load_state_dict(state)
    prepared, loader = accelerate.Accelerator(cpu=True).prepare(model, DataLoader(DATASET, BATCH, sampler=sampler))
    return model, loop(prepared, loader, sampler, sampler.state_dict, stops)


def settings(name, **more):
    quiet = {"report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1}
    return {"output_dir": FOLDER / name, "per_device_train_batch_size": BATCH, **quiet, **more}


def trainer(stops, state):
    class Sampled(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return riffle.Sampler(DATASET)

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = stops and state.global_step == STOP

    model, arguments = Model(), transformers.TrainingArguments(**settings("trainer", num_train_epochs=EPOCHS))
    collate = torch.utils.data.default_collate
    made = Sampled(model, arguments, train_dataset=DATASET, data_collator=collate, callbacks=[Stop])
    made.train(resume_from_checkpoint=state)
    return model, str(FOLDER / f"trainer/checkpoint-{STOP}")


def lit(stops, state):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.sampler = Model(), riffle.Sampler(DATASET)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return StatefulDataLoader(DATASET, BATCH, sampler=self.sampler)

    every = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER / "lit", "{step}", every_n_train_steps=STOP)
    module, limits = Module(), {"max_epochs": EPOCHS, "max_steps": STOP if stops else -1}
    options = {"callbacks": [every] * stops, "enable_checkpointing": stops, "enable_progress_bar": False}
    made = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, **limits, **options)
    made.fit(module, ckpt_path=state)
    return module.model, every.best_model_path


def rows_seen(train):
    whole, _ = train(False, None)
    before, state = train(True, None)
    torch.distributed.barrier()
    after, _ = train(False, state)
    return {"whole": whole.seen, "resumed": before.seen + after.seen}


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(TOKENIZER), **sizes))


def steps_in_order(kind, config, **options):
    """For each step, where this rank's rows stand in a mixture of two stages."""
    tokens = riffle.load([{"input_ids": [n, n, n], "labels": [n, n, n]} for n in range(ROWS)]).pack(3)
    stages = [{"size": ROWS // 2, "shares": {name: 1}} for name in "ab"]
    plan = riffle.mix({"a": tokens.take(ROWS // 2), "b": tokens.skip(ROWS // 2)}, stages=stages)
    order, steps, trained = [row["input_ids"][0] for row in plan], [], model()
    collate = riffle.sft.collate(TOKENIZER, model=torch.nn.parallel.DistributedDataParallel(model()))
    trained.model.embed_tokens.register_forward_pre_hook(lambda _, ids: steps.append(ids[0][:, 0].tolist()))
    options |= {"num_train_epochs": 1, "save_strategy": "no", "train_sampling_strategy": "sequential"}
    dataset = plan.to_hf() if kind is trl.SFTTrainer else plan
    kind(trained, config(**settings("stages", **options)), collate, dataset, processing_class=TOKENIZER).train()
    return [list(map(order.index, step)) for step in steps]


def losses(kind, config, dataset, **options):
    arguments = config(**settings("trl", max_steps=3, learning_rate=0.05, save_strategy="no", **options))
    reference = {"ref_model": model()} if kind is trl.DPOTrainer else {}
    made = kind(model(), args=arguments, train_dataset=dataset, processing_class=TOKENIZER, **reference)
    made.train()
    return [entry["loss"] for entry in made.state.log_history if "loss" in entry]


def pair(row):
    return {"prompt": f"After {row['n']} comes", "chosen": f" {row['n'] + 1}", "rejected": " a fish" * (row["n"] % 3)}


def text(row):
    return {"text": f"Row {row['n']}" + " and on" * (row["n"] % 4)}


torch.distributed.init_process_group("gloo")
found = {train.__name__: rows_seen(train) for train in (plain, stateful, accelerated, trainer, lit)}
found["in order"] = {
    "Trainer": steps_in_order(transformers.Trainer, transformers.TrainingArguments),
    "SFTTrainer": steps_in_order(trl.SFTTrainer, trl.SFTConfig, dataset_kwargs={"skip_prepare_dataset": True}),
}
if RANK == 0:
    datasets.Dataset.from_list([{"n": n} for n in range(ROWS)]).save_to_disk(FOLDER / "eager")
torch.distributed.barrier()
for name, kind, config, function, options in [
    ("packing", trl.SFTTrainer, trl.SFTConfig, text, {"packing": True, "max_length": 16}),
    ("preferences", trl.DPOTrainer, trl.DPOConfig, pair, {"precompute_ref_log_probs": True}),
]:
    with accelerate.PartialState().main_process_first():
        theirs = datasets.load_from_disk(FOLDER / "eager").map(function)
    ours = DATASET.remove_columns("x").map(function).to_hf()
    found[name] = [losses(kind, config, dataset, **options) for dataset in (ours, theirs)]
(FOLDER / f"{RANK}.json").write_text(json.dumps(found))
