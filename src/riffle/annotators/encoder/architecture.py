"""The two architectures that riffle runs itself: what their configs may say, and the weights that they have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from riffle.errors import RefusedError

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Shapes = dict[str, tuple[int, ...]]


class _Config(msgspec.Struct, kw_only=True):
    """Each key that bears on the forward pass, with the values that riffle implements."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    hidden_act: Literal["gelu"] = "gelu"
    layer_norm_eps: float = 1e-12
    is_decoder: bool = False
    add_cross_attention: bool = False
    pruned_heads: dict[str, Any] | None = None
    quantization_config: Any = None

    def switched_on(self) -> list[str]:
        return [key for key in _MUST_BE_OFF if getattr(self, key, None)]


_MUST_BE_OFF = (
    *("is_decoder", "add_cross_attention", "pruned_heads", "quantization_config"),
    *("logn_attention_scale", "logn_attention_clip1", "rope_parameters"),
)


class _BertConfig(_Config, kw_only=True):
    max_position_embeddings: _Size = 512
    type_vocab_size: _Size = 2
    position_embedding_type: Literal["absolute"] | None = "absolute"


class _RopeScaling(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["ntk"]
    factor: Annotated[float, msgspec.Meta(ge=1)]
    mixed_b: None = None
    rope_type: Literal["ntk"] = "ntk"


class _GteConfig(_Config, kw_only=True):
    max_position_embeddings: _Size
    type_vocab_size: Annotated[int, msgspec.Meta(ge=0)]
    rope_theta: Annotated[float, msgspec.Meta(gt=0)]
    rope_scaling: _RopeScaling | None = None
    rope_parameters: Any = None
    position_embedding_type: Literal["rope"] = "rope"
    layer_norm_type: Literal["layer_norm"] = "layer_norm"
    pack_qkv: bool = True
    logn_attention_scale: bool = False
    logn_attention_clip1: bool = False


@dataclass(frozen=True, kw_only=True)
class Architecture:
    prefix: Literal["bert", "new"]
    layers: int
    heads: int
    positions: int
    norm_epsilon: float
    rope: tuple[float, float] | None
    """The base and the NTK factor of the rotary table; None where positions have embeddings."""


def modern_name(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def own_architecture(config: dict[str, Any], shapes: _Shapes, path: Path) -> Architecture | None:
    """None for another type of model. Refuses one of these two that riffle would compute wrongly."""
    prefix = config.get("model_type")
    if prefix not in ("bert", "new"):
        return None
    remedy = "riffle does not implement that. Run this model from a `python` annotator."
    try:
        known = msgspec.convert(config, _BertConfig) if prefix == "bert" else msgspec.convert(config, _GteConfig)
    except msgspec.ValidationError as error:
        raise RefusedError(f"{path}: {error}. {remedy}") from error
    if switched := known.switched_on():
        raise RefusedError(f"{path} sets {switched[0]}. {remedy}")
    if known.hidden_size % (known.num_attention_heads * (1 if prefix == "bert" else 2)):
        raise RefusedError(f"{path}: hidden_size does not divide among num_attention_heads. Mend the config.")
    rope = None
    if isinstance(known, _GteConfig):
        if not known.pack_qkv:
            raise RefusedError(f"{path} turns pack_qkv off. {remedy}")
        rope = known.rope_theta, known.rope_scaling.factor if known.rope_scaling else 1.0
    _check_weights({modern_name(name): shape for name, shape in shapes.items()}, known, prefix, path.parent)
    return Architecture(
        prefix=prefix,
        layers=known.num_hidden_layers,
        heads=known.num_attention_heads,
        positions=known.max_position_embeddings,
        norm_epsilon=known.layer_norm_eps,
        rope=rope,
    )


def _check_weights(found: _Shapes, config: _BertConfig | _GteConfig, prefix: str, folder: Path) -> None:
    found.pop(f"{prefix}.embeddings.position_ids", None)  # Older versions of transformers saved this range.
    expected = _expected_shapes(config, prefix, (found.get("classifier.weight") or (0,))[0])
    remedy = "Give a sequence classifier whose weights match its config.json."
    if missing := [name for name in expected if name not in found]:
        raise RefusedError(f"The model {folder} lacks the weight {missing[0]} ({len(missing)} in all). {remedy}")
    if unknown := [name for name in found if name not in expected]:
        raise RefusedError(f"The model {folder} has the unknown weight {unknown[0]} ({len(unknown)} in all). {remedy}")
    for name, shape in expected.items():
        if found[name] != shape:
            raise RefusedError(f"In the model {folder}, {name} has the shape {found[name]}, not {shape}. {remedy}")


def _expected_shapes(config: _BertConfig | _GteConfig, prefix: str, outputs: int) -> _Shapes:
    width, inner = config.hidden_size, config.intermediate_size
    without_bias: _Shapes = {"embeddings.word_embeddings": (config.vocab_size, width)}
    if config.type_vocab_size:
        without_bias["embeddings.token_type_embeddings"] = config.type_vocab_size, width
    layer: _Shapes
    if prefix == "bert":
        without_bias["embeddings.position_embeddings"] = config.max_position_embeddings, width
        layer = {
            **{
                f"attention.{name}": (width, width) for name in ("self.query", "self.key", "self.value", "output.dense")
            },
            **{"attention.output.LayerNorm": (width,), "output.LayerNorm": (width,)},
            **{"intermediate.dense": (inner, width), "output.dense": (width, inner)},
        }
    else:
        for number in range(config.num_hidden_layers):
            without_bias[f"encoder.layer.{number}.mlp.up_gate_proj"] = 2 * inner, width
        layer = {
            **{"attention.qkv_proj": (3 * width, width), "attention.o_proj": (width, width)},
            **{"attn_ln": (width,), "mlp_ln": (width,), "mlp.down_proj": (width, inner)},
        }
    with_bias: _Shapes = {"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)}
    for number in range(config.num_hidden_layers):
        with_bias |= {f"encoder.layer.{number}.{name}": shape for name, shape in layer.items()}
    return {
        "classifier.weight": (outputs, width),
        "classifier.bias": (outputs,),
        **{f"{prefix}.{name}.weight": shape for name, shape in (without_bias | with_bias).items()},
        **{f"{prefix}.{name}.bias": shape[:1] for name, shape in with_bias.items()},
    }
