"""Converts text to token ids and ids to bytes, and keeps clients from injecting special tokens.

A special token's name is encoded as that token only if MARK precedes it. MARK is a lone surrogate,
and those are removed from clients' text. So nothing in a message can become a special token, even
if it is split across parts.
"""

import re
import uuid
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mmserve.config import ConfigError

MARK = "\ud800"
_BREAK = "\ud801"  # Forces a token boundary.

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TAG = re.compile(r"<.+>|\[.+\]")


class Tokenizer:
    """It is thread-safe, since nothing changes after construction and `reserve`."""

    def __init__(self, folder: Path, allowed_tokens: Collection[str] = ()) -> None:
        """`allowed_tokens` are encoded as special tokens even without MARK."""
        self.pretrained = _load(folder)
        self._backend = self.pretrained.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        self._added_text = {i: token.content for i, token in added.items() if not token.special}
        self._special_tokens = {i: token for i, token in added.items() if token.special}
        self._added = {token.content: (i, token) for i, token in added.items()}
        vocabulary = self._backend.get_vocab()
        if len(vocabulary) <= len(added):
            raise ConfigError(f"{folder} has no tokenizer files")
        self.size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))
        if unknown := [name for name in allowed_tokens if name not in self._added]:
            raise ConfigError(
                f"allowed_special_tokens names {unknown[0]!r}, which is not one of this model's "
                "special tokens; write them as tokenizer.json does, with commas between"
            )
        # Added tokens that look like markup, but that the tokenizer does not call special.
        self.tags = set(filter(_TAG.fullmatch, self._added_text.values())) - {*allowed_tokens}
        self._reserved = {token.content for token in self._special_tokens.values()}
        self._allowed = self._reserved & {*allowed_tokens}
        self._compile_patterns()

        # The back end treats special tokens as plain text, and `encode` puts this placeholder at
        # each marked one. Encoding the text between them separately would not work, because
        # SentencePiece would add a leading space to each piece.
        self._placeholder = uuid.uuid4().hex
        self._backend.add_tokens([AddedToken(self._placeholder, normalized=False)])
        self._placeholder_id = self._backend.token_to_id(self._placeholder)
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()

    def reserve(self, tags: Collection[str]) -> None:
        """Makes these added tokens need MARK, as special tokens do."""
        self._backend.add_special_tokens([self._added[tag][1] for tag in sorted(tags)])
        self._reserved.update(tags)
        self._compile_patterns()

    def _compile_patterns(self) -> None:
        names = _any_of(self._reserved)
        self._special = re.compile(f"({names})")
        self._marked = re.compile(f"{MARK}({names})")
        self._boundary = re.compile(f"({MARK}(?:{names})|{_any_of([_BREAK, *self._allowed])})")

    def mark(self, trusted_text: str) -> str:
        return self._special.sub(rf"{MARK}\1", trusted_text)

    def unmarked_special_tokens(self, text: str) -> list[str]:
        return self._special.findall(self._marked.sub(MARK, text))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        split = self._boundary.split(text)
        pieces = split[::2]
        boundary_ids: list[int | None] = []
        for i, name in enumerate(split[1::2]):
            token_id, token = self._added.get(name.removeprefix(MARK), (None, None))
            boundary_ids.append(token_id)
            if token and token.lstrip:
                pieces[i] = pieces[i].rstrip()
            if token and token.rstrip:
                pieces[i + 1] = pieces[i + 1].lstrip()
        joined = self._placeholder.join(pieces).replace(MARK, "")
        # The batch form releases the GIL.
        (encoding,) = self._backend.encode_batch_fast(
            [joined], add_special_tokens=add_special_tokens
        )
        in_order = iter(boundary_ids)
        token_ids = (next(in_order) if i == self._placeholder_id else i for i in encoding.ids)
        return [token_id for token_id in token_ids if token_id is not None]

    def token_name(self, token_id: int) -> str:
        is_known = 0 <= token_id < self.size
        return (self._backend.id_to_token(token_id) or "") if is_known else ""

    def special_token_bytes(self) -> dict[int, bytes]:
        return {i: token.content.encode() for i, token in self._special_tokens.items()}

    def token_bytes(self, vocab_size: int) -> list[bytes]:
        is_byte_level = _is_byte_level(self._backend)
        alphabet = _byte_level_alphabet()

        def convert(token_id: int) -> bytes:
            if token_id in self._special_tokens:
                return b""
            if token_id in self._added_text:
                return str(self._added_text[token_id]).encode()
            name = self.token_name(token_id)
            if is_byte_level:
                return name.translate(alphabet).encode("latin-1", "replace")
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            return name.replace("▁", " ").encode()

        return [convert(token_id) for token_id in range(vocab_size)]


def as_text(text: str, tags: Iterable[str]) -> str:
    """Breaks up these added tokens, so that `encode` treats them as plain text."""
    for tag in tags:
        text = text.replace(tag, tag[0] + _BREAK + tag[1:])
    return text


def _load(folder: Path) -> Any:
    # AutoTokenizer comes first, as transformers' classes replace some of tokenizer.json's rules.
    # But under the label LlamaTokenizerFast, it may give a byte-level vocabulary SentencePiece's
    # rules, which lose every space. PreTrainedTokenizerFast takes the file as it stands.
    for loader in (AutoTokenizer, PreTrainedTokenizerFast):
        try:
            # Left unset, transformers may ask on the terminal whether to run a checkpoint's code.
            pretrained: Any = loader.from_pretrained(folder, trust_remote_code=False)
            backend = pretrained.backend_tokenizer
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
        spaces = [name for name in "Ġ▁ " if backend.model.token_to_id(name) is not None]
        if spaces != ["Ġ"] or _is_byte_level(backend):
            return pretrained
    raise ConfigError(f"the tokenizer in {folder} has a byte-level vocabulary, but no such decoder")


def _is_byte_level(backend: Any) -> bool:
    return backend.decoder is not None and backend.decoder.decode(["a", "Ġ"]) == "a "


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes the unprintable bytes, in order, as the characters from U+0100 on."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return dict(enumerate(unprintable, start=0x100))
