"""A classifier that riffle runs itself: the shape of its forward pass, and the weights that this reads."""

from dataclasses import dataclass
from typing import Literal

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """Of a checkpoint's modules. `{}` stands for the number of a layer."""

    words: str
    positions: str | None = None
    types: str | None = None
    embedding_norm: str
    attention_in: tuple[str, ...]
    """Queries, keys and values, or one module in which they are stacked."""
    attention_out: str
    attention_norm: str
    up: str
    down: str
    feed_norm: str
    final_norm: str | None = None
    pooler: str
    pooler_norm: str | None = None
    classifier: str = "classifier"
    unused: tuple[str, ...] = ()
    """Weights that may be there, and that transformers does not read either."""


@dataclass(frozen=True)
class Rope:
    base: float
    ntk_factor: float = 1.0


@dataclass(frozen=True)
class Sight:
    """How a layer sees the other tokens."""

    rope: Rope | None = None
    reach: int | None = None
    """How many it sees on each side; None for the whole document."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    names: ModuleNames
    without_bias: frozenset[str] = frozenset()
    vocabulary: int
    types: int = 0
    positions: int
    width: int
    inner_width: int
    heads: int
    layers: tuple[Sight, ...]
    norm_epsilon: float
    norms_first: bool = False
    """Whether a norm comes before its block, and not after the sum with it."""
    gate_half: Literal[0, 1] | None = None
    """If `up` is two stacked halves that are multiplied, the one that goes through GELU."""
    padding_id: int | None = None
    """For RoBERTa, whose positions begin after this number."""
    pooling: Literal["cls", "mean"] = "cls"
    pooler_activation: Literal["tanh", "gelu"] = "tanh"

    @property
    def most_tokens(self) -> int:
        return self.positions - (0 if self.padding_id is None else self.padding_id + 1)

    def outputs(self, found: Shapes) -> int:
        return (found.get(f"{self.names.classifier}.weight") or (0,))[0]

    def mismatch(self, stored: Shapes) -> str | None:
        """What is wrong with these weights, as the end of a sentence about the model."""
        found = {modern_name(name): shape for name, shape in stored.items() if name not in self.names.unused}
        expected = self._shapes(self.outputs(found))
        if missing := [name for name in expected if name not in found]:
            return f"lacks the weight {missing[0]} ({len(missing)} in all)"
        if unknown := [name for name in found if name not in expected]:
            return f"has the unknown weight {unknown[0]} ({len(unknown)} in all)"
        for name, shape in expected.items():
            if found[name] != shape:
                return f"has the shape {found[name]} for {name}, not {shape}"
        return None

    def _shapes(self, outputs: int) -> Shapes:
        names, width, inner = self.names, self.width, self.inner_width
        tables = {names.words: self.vocabulary, names.positions: self.positions, names.types: self.types}
        shapes: Shapes = {f"{name}.weight": (rows, width) for name, rows in tables.items() if name and rows}
        norms = names.embedding_norm, names.attention_norm, names.feed_norm, names.final_norm, names.pooler_norm
        modules: Shapes = {
            **dict.fromkeys(filter(None, norms), (width,)),
            **dict.fromkeys(names.attention_in, (3 * width // len(names.attention_in), width)),
            names.attention_out: (width, width),
            names.up: (inner if self.gate_half is None else 2 * inner, width),
            names.down: (width, inner),
            names.pooler: (width, width),
            names.classifier: (outputs, width),
        }
        for name, shape in modules.items():
            # The embeddings' norm serves the first layer too.
            for number in range(self.norms_first and name == names.attention_norm, len(self.layers)):
                shapes[f"{name.format(number)}.weight"] = shape
                if name not in self.without_bias:
                    shapes[f"{name.format(number)}.bias"] = shape[:1]
        return shapes


def modern_name(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
