"""The `kv_transfer_params` that a router carries between servers. A client can forge them."""

import hashlib
import hmac
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import msgpack

from .._settings import invalid

_MAX_TEXT = 512
_MAX_TOKENS = 1 << 24


def digest_of(token_ids: Sequence[int], embeddings: bytes | memoryview, adapter: str) -> str:
    """Names what a cache was computed from."""
    digest = hashlib.sha256(msgpack.encode(token_ids))
    digest.update(embeddings)
    digest.update(adapter.encode())
    return digest.hexdigest()[:32]


class Offer(NamedTuple):
    """A cache that waits to be loaded.

    Attributes:
        ticket: Where it is.
        tokens: How many it covers.
        digest: From `digest_of` those tokens.
    """

    ticket: str
    tokens: int
    digest: str

    def to_params(self, secret: bytes | None) -> dict[str, Any]:
        signature = {} if secret is None else {"signature": self._signature(secret)}
        return self._asdict() | signature

    @classmethod
    def from_params(cls, params: Mapping[str, Any], secret: bytes | None) -> "Offer":
        """Raises `InvalidInput` unless they are well formed and, with a secret, signed by it."""
        tokens = params.get("tokens")
        ticket = _text(params, "ticket")
        if type(tokens) is not int or not 0 < tokens <= _MAX_TOKENS:
            raise invalid(f"kv_transfer_params has tokens={reprlib.repr(tokens)}")
        offer = cls(ticket, tokens, _text(params, "digest"))
        if secret is not None:
            signature = _text(params, "signature") if "signature" in params else ""
            if not hmac.compare_digest(signature, offer._signature(secret)):
                raise invalid("kv_transfer_params was not signed with this server's secret")
        return offer

    def _signature(self, secret: bytes) -> str:
        # The label keeps this apart from the other uses of the secret.
        message = f"kvferry vllm offer\n{self.ticket}\n{self.tokens}\n{self.digest}"
        return hmac.digest(secret, message.encode(), "sha256").hex()[:32]


def _text(params: Mapping[str, Any], name: str) -> str:
    text = params.get(name)
    if isinstance(text, str) and len(text) <= _MAX_TEXT and text.isascii() and text.isprintable():
        return text
    raise invalid(f"kv_transfer_params has {name}={reprlib.repr(text)}")
