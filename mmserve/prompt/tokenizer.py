"""Text to ids and ids to bytes, with special tokens only where they are marked.

A special token counts only if MARK stands before it. MARK is a lone surrogate, which no request
may hold, so nothing that a client types can become a special token, however it is split up.
"""

import re
import uuid
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import AutoTokenizer

from mmserve.config import ConfigError

MARK = "\ud800"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Nothing changes after construction, so threads may share it."""

    def __init__(self, folder: Path) -> None:
        try:
            # Not tokenizer.json as it stands: transformers' classes replace some of its rules.
            self.pretrained: Any = AutoTokenizer.from_pretrained(folder)
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error
        added = self._backend.get_added_tokens_decoder()
        self._added_text = {i: token.content for i, token in added.items() if not token.special}
        self._special_tokens = {i: token for i, token in added.items() if token.special}
        self._special_ids = {token.content: i for i, token in self._special_tokens.items()}
        vocabulary = self._backend.get_vocab()
        if len(vocabulary) <= len(added):
            raise ConfigError(f"{folder} has no tokenizer files")
        self.size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))
        names = "|".join(map(re.escape, sorted(self._special_ids, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(f"({names})")
        self._marked = re.compile(f"{MARK}({names})")

        # The back end takes special tokens for plain text, and finds a stand-in at each marked
        # one. Encoding the pieces apart would start each with SentencePiece's leading space.
        self._stand_in = uuid.uuid4().hex
        self._backend.add_tokens([AddedToken(self._stand_in, normalized=False)])
        self._stand_in_id = self._backend.token_to_id(self._stand_in)
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()

    def mark(self, trusted_text: str) -> str:
        return self._special.sub(rf"{MARK}\1", trusted_text)

    def unmarked_special_tokens(self, text: str) -> list[str]:
        return self._special.findall(self._marked.sub(MARK, text))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        split = self._marked.split(text)
        pieces, special_ids = split[::2], [self._special_ids[name] for name in split[1::2]]
        for i, token_id in enumerate(special_ids):
            if self._special_tokens[token_id].lstrip:
                pieces[i] = pieces[i].rstrip()
            if self._special_tokens[token_id].rstrip:
                pieces[i + 1] = pieces[i + 1].lstrip()
        joined = self._stand_in.join(pieces).replace(MARK, "")
        # The batch form releases the GIL.
        (encoding,) = self._backend.encode_batch_fast(
            [joined], add_special_tokens=add_special_tokens
        )
        in_order = iter(special_ids)
        return [next(in_order) if i == self._stand_in_id else i for i in encoding.ids]

    def token_name(self, token_id: int) -> str:
        is_known = 0 <= token_id < self.size
        return (self._backend.id_to_token(token_id) or "") if is_known else ""

    def special_token_bytes(self) -> dict[int, bytes]:
        return {i: token.content.encode() for i, token in self._special_tokens.items()}

    def token_bytes(self, vocab_size: int) -> list[bytes]:
        decoder = self._backend.decoder
        is_byte_level = decoder is not None and decoder.decode(["a", "Ġ"]) == "a "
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


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes the unprintable bytes, in order, as the characters from U+0100 on."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return dict(enumerate(unprintable, start=0x100))
