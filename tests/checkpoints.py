"""Classifiers with random weights, laid out as the real ones are, and transformers as their oracle."""

import copy
import json
import shutil
from unittest import SkipTest

import torch
from safetensors.torch import load_file, save_file

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
FULL = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
TOPICS = [f"Topic {number}" for number in range(24)]


def write_bert(folder, tokenizer, size=TINY, labels=1, seed=0, **changes):
    """As fineweb-edu-classifier. transformers names the weights."""
    import transformers

    config = transformers.BertConfig(num_labels=labels, architectures=["BertForSequenceClassification"], **size)
    with torch.device("meta"):
        shapes = {k: v.shape for k, v in transformers.BertForSequenceClassification(config).state_dict().items()}
    return _write(folder, tokenizer, json.loads(config.to_json_string(use_diff=False)) | changes, shapes, seed)


def write_roberta(folder, tokenizer, size=TINY, kind="xlm-roberta", **changes):
    """As a classifier on xlm-roberta-base."""
    config = {"max_position_embeddings": 514, "type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
    return _write_as_named(folder, tokenizer, {"model_type": kind, "vocab_size": 50368} | config | size | changes)


def write_modernbert(folder, tokenizer, size=TINY | {"num_hidden_layers": 4}, **changes):
    """As a classifier on ModernBERT-base, whose config is that of transformers 4."""
    config = {
        **{"model_type": "modernbert", "vocab_size": 50368, "max_position_embeddings": 8192, "local_attention": 128},
        **{"global_attn_every_n_layers": 3, "global_rope_theta": 160000.0, "local_rope_theta": 10000.0},
        **{"classifier_pooling": "mean", "position_embedding_type": "absolute"},
    }
    return _write_as_named(folder, tokenizer, config | size | changes)


def _write_as_named(folder, tokenizer, config):
    """transformers names the weights."""
    import transformers

    config = config | {"id2label": {"0": "low", "1": "middle", "2": "high"}}
    with torch.device("meta"):
        known = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        model = transformers.AutoModelForSequenceClassification.from_config(known)
    return _write(folder, tokenizer, config, {name: t.shape for name, t in model.state_dict().items()}, 0)


def write_on_real_body(folder, files, **changes):
    """A masked language model's `files`, with a random head where it has none that a classifier could use."""
    config = json.loads(files["config.json"].read_text()) | {"architectures": None} | changes
    width, generator = config["hidden_size"], torch.Generator().manual_seed(0)
    heads = (
        {"classifier": 2}
        if "roberta" not in config["model_type"]
        else {"classifier.dense": width, "classifier.out_proj": 2}
    )
    tensors = load_file(files["model.safetensors"])
    tensors = {name: t for name, t in tensors.items() if not name.startswith(("cls.", "lm_head.", "decoder."))}
    for name, rows in heads.items():
        tensors[f"{name}.weight"] = torch.randn(rows, width, generator=generator) / width**0.5
        tensors[f"{name}.bias"] = torch.randn(rows, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(files["tokenizer.json"], folder)
    return folder


def write_gte(folder, tokenizer, size=TINY, names=TOPICS, seed=0, **changes):
    """As WebOrganizer/TopicClassifier."""
    config = {
        **{"architectures": ["NewForSequenceClassification"], "model_type": "new", "hidden_act": "gelu", **size},
        **{"auto_map": {"AutoModelForSequenceClassification": "modeling.NewForSequenceClassification"}},
        **{"vocab_size": 30528, "type_vocab_size": 0, "pad_token_id": 0, "max_position_embeddings": 8192},
        **{"position_embedding_type": "rope", "rope_theta": 500000, "rope_scaling": {"type": "ntk", "factor": 2.0}},
        **{"layer_norm_type": "layer_norm", "layer_norm_eps": 1e-12, "pack_qkv": True, "torch_dtype": "float32"},
        **{"logn_attention_scale": False, "logn_attention_clip1": False, "unpad_inputs": True},
        "id2label": dict(sorted((str(number), name) for number, name in enumerate(names))),
    } | changes
    width, inner = size["hidden_size"], size["intermediate_size"]
    biased = {
        "new.embeddings.LayerNorm": (width,),
        "new.pooler.dense": (width, width),
        "classifier": (len(names), width),
    }
    shapes = {"new.embeddings.word_embeddings.weight": (30528, width)}
    if config["type_vocab_size"]:
        shapes["new.embeddings.token_type_embeddings.weight"] = (config["type_vocab_size"], width)
    for number in range(size["num_hidden_layers"]):
        at = f"new.encoder.layer.{number}"
        biased |= {f"{at}.attention.qkv_proj": (3 * width, width), f"{at}.attention.o_proj": (width, width)}
        biased |= {f"{at}.attn_ln": (width,), f"{at}.mlp_ln": (width,), f"{at}.mlp.down_proj": (width, inner)}
        shapes[f"{at}.mlp.up_gate_proj.weight"] = (2 * inner, width)
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    _write(folder, tokenizer, config, shapes, seed)
    (folder / "modeling.py").write_text("raise SystemExit('code that came with a model was run')\n")
    return folder


def _write(folder, tokenizer, config, shapes, seed):
    """Each matrix keeps the size of its input. With the usual 0.02, attention is even and hides mistakes."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    gain = 1.5 if config["num_hidden_layers"] < 4 else 0.8
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        is_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = noise * gain / shape[1] ** 0.5 if len(shape) == 2 else noise / 10 + is_scale
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(tokenizer, folder / "tokenizer.json")
    return folder


def load_oracle(folder, **options):
    import transformers

    stored = json.loads((folder / "config.json").read_text())
    if stored["model_type"] != "new":
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **options).eval()
    if not hasattr(transformers, "GteConfig"):
        raise SkipTest("this transformers has no GTE model to compare with")
    # transformers has no NTK type, but linear scaling of a larger base gives the same table.
    factor = (stored["rope_scaling"] or {"factor": 1.0})["factor"]
    head = stored["hidden_size"] // stored["num_attention_heads"]
    config = transformers.GteConfig(
        **{key: stored[key] for key in (*TINY, "vocab_size", "type_vocab_size", "pad_token_id")},
        num_labels=len(stored["id2label"]),
        rope_parameters={
            "rope_type": "linear",
            "rope_theta": stored["rope_theta"] * factor,
            "factor": factor ** (2 / head),
        },
    )
    model, loading = transformers.GteForSequenceClassification.from_pretrained(
        folder, config=config, output_loading_info=True, **options
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model.eval()


def oracle_logits(folder, texts, max_tokens):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model = load_oracle(folder)
    with torch.inference_mode():
        ids = (tokenizer(text, truncation=True, max_length=max_tokens, return_tensors="pt").input_ids for text in texts)
        return torch.cat([model(input_ids=row).logits for row in ids]).numpy()
