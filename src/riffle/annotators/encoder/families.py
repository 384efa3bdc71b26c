"""BERT, RoBERTa, GTE and ModernBERT: what their configs may say, and what their weights are called."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from riffle.annotators.encoder.architecture import Architecture, ModuleNames, Rope, Shapes, Sight
from riffle.errors import RefusedError

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Base = Annotated[float, msgspec.Meta(gt=0)]
_LayerType = Literal["full_attention", "sliding_attention"]


class _Config(msgspec.Struct, kw_only=True):
    """Each key that bears on the forward pass, with the values that riffle implements."""

    falls_back: ClassVar[bool] = False
    """Whether transformers gets what riffle does not implement. It lacks GTE, and ignores some of BERT's keys."""
    must_be_off: ClassVar[tuple[str, ...]] = (
        *("is_decoder", "is_causal", "add_cross_attention", "pruned_heads", "quantization_config"),
    )

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    hidden_act: Literal["gelu"] = "gelu"
    layer_norm_eps: float = 1e-12
    is_decoder: bool | None = None
    is_causal: bool | None = None
    add_cross_attention: bool | None = None
    pruned_heads: Any = None
    quantization_config: Any = None

    def __post_init__(self) -> None:
        for key in self.must_be_off:
            if getattr(self, key):
                raise ValueError(f"{key} is set")

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def _sized(self, **others: Any) -> Architecture:
        sizes: dict[str, Any] = {
            "vocabulary": self.vocab_size,
            "width": self.hidden_size,
            "inner_width": self.intermediate_size,
        }
        sizes |= {"heads": self.num_attention_heads, "norm_epsilon": self.layer_norm_eps}
        return Architecture(**sizes | others)


def _bert_names(prefix: str) -> ModuleNames:
    embeddings, layer = f"{prefix}.embeddings", f"{prefix}.encoder.layer.{{}}"
    return ModuleNames(
        words=f"{embeddings}.word_embeddings",
        positions=f"{embeddings}.position_embeddings",
        types=f"{embeddings}.token_type_embeddings",
        embedding_norm=f"{embeddings}.LayerNorm",
        attention_in=tuple(f"{layer}.attention.self.{part}" for part in ("query", "key", "value")),
        attention_out=f"{layer}.attention.output.dense",
        attention_norm=f"{layer}.attention.output.LayerNorm",
        up=f"{layer}.intermediate.dense",
        down=f"{layer}.output.dense",
        feed_norm=f"{layer}.output.LayerNorm",
        pooler=f"{prefix}.pooler.dense",
        unused=(f"{embeddings}.position_ids",),
    )


class _Bert(_Config, kw_only=True):
    max_position_embeddings: _Size = 512
    type_vocab_size: _Size = 2
    position_embedding_type: Literal["absolute"] | None = "absolute"

    def architecture(self) -> Architecture:
        return self._sized(
            names=_bert_names("bert"),
            types=self.type_vocab_size,
            positions=self.max_position_embeddings,
            layers=(Sight(),) * self.num_hidden_layers,
        )


class _Roberta(_Bert, kw_only=True):
    falls_back = True

    pad_token_id: _Count = 1

    def architecture(self) -> Architecture:
        names = _bert_names("roberta")
        unused = (*names.unused, f"{names.pooler}.weight", f"{names.pooler}.bias")
        names = replace(names, pooler="classifier.dense", classifier="classifier.out_proj", unused=unused)
        return replace(super().architecture(), names=names, padding_id=self.pad_token_id)


class _NtkScaling(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["ntk"]
    factor: Annotated[float, msgspec.Meta(ge=1)]
    mixed_b: None = None
    rope_type: Literal["ntk"] = "ntk"


class _Gte(_Config, kw_only=True):
    must_be_off = (*_Config.must_be_off, "logn_attention_scale", "logn_attention_clip1", "rope_parameters")

    max_position_embeddings: _Size
    type_vocab_size: _Count
    rope_theta: _Base
    rope_scaling: _NtkScaling | None = None
    rope_parameters: Any = None
    position_embedding_type: Literal["rope"] = "rope"
    layer_norm_type: Literal["layer_norm"] = "layer_norm"
    pack_qkv: bool = True
    logn_attention_scale: bool = False
    logn_attention_clip1: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pack_qkv:
            raise ValueError("pack_qkv is off")

    def architecture(self) -> Architecture:
        layer = "new.encoder.layer.{}"
        names = replace(
            _bert_names("new"),
            positions=None,
            attention_in=(f"{layer}.attention.qkv_proj",),
            attention_out=f"{layer}.attention.o_proj",
            attention_norm=f"{layer}.attn_ln",
            up=f"{layer}.mlp.up_gate_proj",
            down=f"{layer}.mlp.down_proj",
            feed_norm=f"{layer}.mlp_ln",
        )
        rope = Rope(self.rope_theta, self.rope_scaling.factor if self.rope_scaling else 1.0)
        return self._sized(
            names=names,
            without_bias=frozenset([names.up]),
            types=self.type_vocab_size,
            positions=self.max_position_embeddings,
            layers=(Sight(rope),) * self.num_hidden_layers,
            gate_half=1,
        )


class _PlainRope(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: Literal["default"] = "default"
    rope_theta: _Base | None = None


class _ModernBert(_Config, kw_only=True):
    falls_back = True

    max_position_embeddings: _Size = 8192
    hidden_activation: Literal["gelu"] = "gelu"
    classifier_activation: Literal["gelu"] = "gelu"
    classifier_pooling: Literal["cls", "mean"] = "cls"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    local_attention: _Size = 128
    # As transformers 5 writes them, which wins, and as transformers 4 does.
    layer_types: list[_LayerType] | None = None
    rope_parameters: dict[_LayerType, _PlainRope] | None = None
    global_attn_every_n_layers: _Size = 3
    global_rope_theta: _Base = 160_000.0
    local_rope_theta: _Base = 10_000.0
    rope_scaling: None = None
    partial_rotary_factor: None = None
    sliding_window: None = None
    head_dim: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types does not have one entry for each layer")

    def architecture(self) -> Architecture:
        layer = "model.layers.{}"
        names = ModuleNames(
            words="model.embeddings.tok_embeddings",
            embedding_norm="model.embeddings.norm",
            attention_in=(f"{layer}.attn.Wqkv",),
            attention_out=f"{layer}.attn.Wo",
            attention_norm=f"{layer}.attn_norm",
            up=f"{layer}.mlp.Wi",
            down=f"{layer}.mlp.Wo",
            feed_norm=f"{layer}.mlp_norm",
            final_norm="model.final_norm",
            pooler="head.dense",
            pooler_norm="head.norm",
        )
        norms = names.embedding_norm, names.attention_norm, names.feed_norm, names.final_norm, names.pooler_norm
        biased = {
            norms: self.norm_bias,
            (*names.attention_in, names.attention_out): self.attention_bias,
            (names.up, names.down): self.mlp_bias,
            (names.pooler,): self.classifier_bias,
        }
        return self._sized(
            names=names,
            without_bias=frozenset(name for group, has_bias in biased.items() if not has_bias for name in group),
            positions=self.max_position_embeddings,
            layers=tuple(map(self._view, range(self.num_hidden_layers))),
            norm_epsilon=self.norm_eps,
            norms_first=True,
            gate_half=0,
            pooling=self.classifier_pooling,
            pooler_activation="gelu",
        )

    def _view(self, number: int) -> Sight:
        usual: _LayerType = "sliding_attention" if number % self.global_attn_every_n_layers else "full_attention"
        kind = self.layer_types[number] if self.layer_types else usual
        base = (self.rope_parameters or {}).get(kind, _PlainRope()).rope_theta
        if kind == "full_attention":
            return Sight(Rope(base or self.global_rope_theta))
        return Sight(Rope(base or self.local_rope_theta), self.local_attention // 2)


_FAMILIES: dict[str, type[_Config]] = {
    "bert": _Bert,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _Roberta),
    "new": _Gte,
    "modernbert": _ModernBert,
}


def own_architecture(config: dict[str, Any], shapes: Shapes, path: Path) -> Architecture | None:
    """None for a model that is left to transformers. Refuses one that both would compute wrongly."""
    family = _FAMILIES.get(str(config.get("model_type")))
    try:
        return _checked(family, config, shapes, path) if family else None
    except RefusedError:
        if family and family.falls_back:
            return None
        raise


def _checked(family: type[_Config], config: dict[str, Any], shapes: Shapes, path: Path) -> Architecture:
    try:
        architecture = msgspec.convert(config, family).architecture()
    except msgspec.ValidationError as error:
        remedy = "riffle does not implement that. Run this model from a `python` annotator."
        raise RefusedError(f"{path}: {error}. {remedy}") from error
    if architecture.width % (architecture.heads * (2 if architecture.layers[0].rope else 1)):
        raise RefusedError(f"{path}: hidden_size does not divide among num_attention_heads. Mend the config.")
    if mismatch := architecture.mismatch(shapes):
        remedy = "Give a sequence classifier whose weights match its config.json."
        raise RefusedError(f"The model {path.parent} {mismatch}. {remedy}")
    return architecture
