"""A GGUF file's tokenizer in the form of the `tokenizers` package, which vLLM's front end needs."""

from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Converted

from packdot import Checkpoint, Error, Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
SPACE_MARK = "▁"

# The patterns are their makers'.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"\p{N}{1,3}" + _SIGNS
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
)
# Names, patterns, whether the text is put in NFC, and whether a piece that is a token stays whole.
PRE_TOKENIZERS = [
    (("gpt-2", "phi-2"), [_GPT2], False, False),
    (("smollm", "starcoder", "refact"), [r"\p{N}", _GPT2], False, False),
    (("qwen2", "deepseek-r1-qwen"), [_WORDS + r"\p{N}" + _SIGNS], True, False),
    (("llama-bpe", "llama3", "llama-v3", "falcon3"), [_LLAMA3], False, True),
    (("dbrx", "smaug-bpe"), [_LLAMA3], False, False),
    (("tekken", "pixtral"), [_TEKKEN], False, True),
]
PROBE = (
    "Hello, world! It's 9:41; WE'LL see.\n\n  def f(x):\r\n\treturn x**2 + 1234567.5  # a/b\n"
    "        naïve café Привет 日本語のテキスト 🙂 "
)


def _setting(metadata: dict[str, Any], default: Any, *keys: str) -> Any:
    found = (metadata[f"tokenizer.{key}"] for key in keys if f"tokenizer.{key}" in metadata)
    return next(found, default)


def _byte_level(metadata: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    name = metadata["tokenizer.ggml.pre"]
    known = next((each[1:] for each in PRE_TOKENIZERS if name in each[0]), None)
    if known is None:
        raise Error(f"the vLLM plugin lacks the pre-tokenizer '{name}'")
    patterns, nfc, whole_pieces = known
    merges = [tuple(merge.split(" ")) for merge in _setting(metadata, [], "ggml.merges")]
    merges = [pair for pair in merges if all(each in vocabulary for each in (*pair, "".join(pair)))]
    whole_pieces = _setting(metadata, whole_pieces, "packdot.whole_pieces")
    converted = Converted(models.BPE(vocabulary, merges, ignore_merges=whole_pieces))
    if _setting(metadata, nfc, "packdot.nfc", "ggml.normalizer.nfc"):
        converted.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    converted.decoder = decoders.ByteLevel()
    return converted


def _sentence_piece(metadata: dict[str, Any], vocabulary: dict[str, int], types: list[int]) -> Any:
    scores = metadata["tokenizer.ggml.scores"]
    pieces = {piece: scores[token] for piece, token in vocabulary.items() if types[token] == NORMAL}
    # Of equal scores SentencePiece joins the leftmost, so that the longer left half goes first.
    ranked = sorted(
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    unknown = next((piece for piece, token in vocabulary.items() if types[token] == UNKNOWN), None)
    merges = [each[2:] for each in ranked]
    converted = Converted(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    adds_space = _setting(metadata, True, "ggml.add_space_prefix")
    scheme = _setting(metadata, "", "packdot.prepend_scheme", "ggml.metaspace.prepend_scheme")
    if scheme:
        scheme = scheme if adds_space else "never"
        converted.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        prefix = [normalizers.Prepend(SPACE_MARK)] if adds_space else []
        converted.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    converted.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(adds_space))])
    return converted


def _added_tokens(metadata: dict[str, Any], own: Tokenizer, types: list[int]) -> list[Any]:
    flags = {
        flag: set(_setting(metadata, [], f"packdot.{flag}"))
        for flag in ("lstrip", "rstrip", "single_word", "normalized")
    }
    added = []
    for token, spelling in enumerate(metadata["tokenizer.ggml.tokens"]):
        typed = types[token] in (UNKNOWN, CONTROL, USER_DEFINED)
        # packdot knows the control tokens that converters have typed as something else.
        control = spelling.startswith("<") and (
            token in set(own.encode(spelling, control=True)) - set(own.encode(spelling))
        )
        if spelling and (typed or control):
            special = control or types[token] != USER_DEFINED
            settings = {flag: token in tokens for flag, tokens in flags.items()}
            added.append(AddedToken(spelling, special=special, **settings))
    return added


def convert_tokenizer(checkpoint: Checkpoint) -> Any:
    """A `tokenizers.Tokenizer`. It is refused if it cuts a sample otherwise than packdot's own."""
    own, metadata = Tokenizer(checkpoint), checkpoint.metadata
    spellings = metadata["tokenizer.ggml.tokens"]
    types = _setting(metadata, [NORMAL] * len(spellings), "ggml.token_type")
    vocabulary = {spelling: token for token, spelling in reversed(list(enumerate(spellings)))}
    match metadata["tokenizer.ggml.model"]:
        case "gpt2":
            converted = _byte_level(metadata, vocabulary)
        case "llama":
            converted = _sentence_piece(metadata, vocabulary, types)
        case other:
            raise Error(f"the vLLM plugin lacks the tokenizer '{other}'")
    added = _added_tokens(metadata, own, types)
    converted.add_tokens(added)
    if own.start_token is not None:
        converted.post_processor = processors.TemplateProcessing(
            single="start $A",
            pair="start $A start $B",
            special_tokens=[
                {"id": "start", "ids": [own.start_token], "tokens": [spellings[own.start_token]]}
            ],
        )
    sample = PROBE + "".join(f"{each.content}a {each.content} b\n" for each in added[:300])
    if converted.encode(sample).ids != own.encode(sample, start=True, control=True):
        raise Error("the vLLM plugin cannot convert this tokenizer exactly")
    return converted
