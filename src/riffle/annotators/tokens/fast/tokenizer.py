"""Put a fast tokenizer together: added tokens, normalizers, the added tokens of normalized text, and the model."""

import msgspec
import pyarrow as pa

from riffle.annotators.models.files import ModelFile
from riffle.annotators.tokens.encoded import UNFIT, EncodeTexts
from riffle.annotators.tokens.fast.added import PLAIN, around_added
from riffle.annotators.tokens.fast.bpe import load_bpe
from riffle.annotators.tokens.fast.byte_level import load_byte_level
from riffle.annotators.tokens.fast.config import AddedToken, Config, NotCoveredError, in_order, require
from riffle.annotators.tokens.fast.normalizers import load_normalizer
from riffle.annotators.tokens.fast.unigram import load_unigram
from riffle.annotators.tokens.fast.wordpiece import load_wordpiece
from riffle.annotators.tokens.fast.words import by_words, prefixes_only_the_start
from riffle.annotators.tokens.reference import model_ids, scored_pieces, token_ids


def load_fast(model: ModelFile, *, spells_special: bool) -> EncodeTexts | None:
    """It adds no special tokens. With `spells_special`, a special token in a text is taken for plain text."""
    try:
        return _assemble(model, msgspec.json.decode(model.path.read_bytes(), type=Config), spells_special)
    except (NotCoveredError, msgspec.ValidationError):
        return None


def _assemble(model: ModelFile, config: Config, spells_special: bool) -> EncodeTexts:
    def id_of(token: AddedToken) -> int:
        if token.special and spells_special:
            return PLAIN
        looks_around = token.single_word or token.lstrip or token.rstrip or prefixes_only_the_start(config)
        return UNFIT if looks_around else token_ids(model)[token.content]

    require(len({token.content for token in config.added_tokens} - {""}) == len(config.added_tokens))
    normalize = load_normalizer(config.normalizer)
    raw = [(token.content, id_of(token)) for token in config.added_tokens if not token.normalized]
    later = [token for token in config.added_tokens if token.normalized]
    # Version 1 of `tokenizers` tells the id of one of these only by encoding it, which another within it would spoil.
    joined = "\0".join(token.content for token in later)
    require(not any(content in joined for content, _ in raw))
    spellings = normalize(pa.array([token.content for token in later], pa.large_string())).to_pylist()
    encode = around_added(list(zip(spellings, map(id_of, later), strict=True)), _load_model(model, config))
    return around_added(raw, lambda texts: encode(normalize(texts)))


def _load_model(model: ModelFile, config: Config) -> EncodeTexts:
    ids, kind = model_ids(model), config.model.kind
    require(ids and len(set(ids.values())) == len(ids) and max(ids.values()) < 1 << 30)
    if [settings.get("type") for settings in in_order(config.pre_tokenizer)][-1:] == ["ByteLevel"]:
        return load_byte_level(config, ids)
    if kind == "Unigram":
        return by_words(config, ids, load_unigram(config.model, scored_pieces(model)))
    require(kind in ("BPE", "WordPiece"))
    return by_words(config, ids, (load_bpe if kind == "BPE" else load_wordpiece)(config.model, ids))
