"""Rebuilds a `tokenizer.json` from the vocabulary in a GGUF file."""

from collections.abc import Sequence
from typing import Any

from jaxrt.models.published.options import Options

Spec = dict[str, Any]

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# A file only names the patterns that cut text into words, each applied to the pieces of the last.
_WORDS = {
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}"),
    "gpt-2": (_GPT2,),
    "smollm": (r"\p{N}", _GPT2),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
}


def read(options: Options) -> tuple[Spec, dict[str, str], list[int]]:
    """The tokenizer's spec, the texts of its named tokens, and the ids that end a reply."""
    build = options.choice("tokenizer.ggml.model", {"gpt2": _byte_level, "llama": _sentence_piece})
    tokens = _list(options, "tokens", str)
    kinds = _list(options, "token_type", int, len(tokens), default=[1] * len(tokens))
    ids = {
        role: options.count(f"tokenizer.ggml.{role}_token_id", least=0, most=len(tokens) - 1)
        for role in ("bos", "eos", "eot", "eom", "unknown")
        if options.get(f"tokenizer.ggml.{role}_token_id") is not None
    }
    spec, opens = build(options, tokens)
    spec["model"] |= {"type": "BPE", "vocab": {text: token for token, text in enumerate(tokens)}}
    if "unknown" in ids:
        spec["model"]["unk_token"] = tokens[ids["unknown"]]
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec["added_tokens"] = [
        {"id": token, "content": tokens[token], "special": kind != _USER_DEFINED, **exact}
        for token, kind in enumerate(kinds)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    if options.flag("tokenizer.ggml.add_bos_token", opens) and "bos" in ids:
        spec["post_processor"] = _opening(tokens[ids["bos"]], ids["bos"])
    named = {f"{role[:3]}_token": tokens[ids[role]] for role in ("bos", "eos", "unknown") if role in ids}
    # A file has room for few end tokens, so these well-known ones are often left unmarked.
    known = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"}
    stops = [token["id"] for token in spec["added_tokens"] if token["content"] in known]
    return {"version": "1.0", **spec}, named, stops + [ids[r] for r in ("eos", "eot", "eom") if r in ids]


def _byte_level(options: Options, tokens: Sequence[str]) -> tuple[Spec, bool]:
    """GPT-2's kind, and whether a text opens with the `bos` token by default."""
    patterns = options.choice("tokenizer.ggml.pre", _WORDS, "default")
    splits = [
        {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if _QWEN2 in patterns else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {"merges": _list(options, "merges", str, default=[]), "ignore_merges": _LLAMA3 in patterns},
        "decoder": as_bytes,
    }, _LLAMA3 in patterns


def _sentence_piece(options: Options, tokens: Sequence[str]) -> tuple[Spec, bool]:
    """Llama 2's kind. It has no list of merges: it joins the neighbours whose union scores best."""
    scores = dict(zip(tokens, _list(options, "scores", float, len(tokens)), strict=True))
    merges = [
        [text[:cut], text[cut:]]
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    normalizers: list[Spec] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Spec] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if options.flag("tokenizer.ggml.add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, True


def _opening(text: str, token: int) -> Spec:
    """The step that puts one token in front of a text."""
    single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {text: {"id": text, "ids": [token], "tokens": [text]}},
    }


def _list(
    options: Options, key: str, kind: type, length: int | None = None, default: Any = None
) -> list[Any]:
    name = f"tokenizer.ggml.{key}"
    values = options.get(name, default)
    fits = isinstance(values, list | tuple) and length in (None, len(values))
    if not fits or not all(isinstance(value, kind) for value in values):
        raise options.invalid(name, f"a list of {kind.__name__}" + (", one for each token" if length else ""))
    return list(values)
