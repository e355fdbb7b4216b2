"""Hashes, Merkle trees and signatures."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from encoding import Reader, require

T = TypeVar("T")

FIELD_PRIME = 2**255 - 19
GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493
ORDER_8_Y = 0x05FC536D880238B13933C6D305ACDFD5F098EFF289F4C345B027B2C28F95E826
SMALL_ORDER_YS = {0, 1, FIELD_PRIME - 1, ORDER_8_Y, FIELD_PRIME - ORDER_8_Y}
KEY_TREE_LEVELS = 6


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def tagged(tag: str, data: bytes) -> bytes:
    return sha256(tag.encode() + b"\0" + data)


def u64be(number: int) -> bytes:
    return number.to_bytes(8, "big")


def signed_text(tag: str, encoded: bytes) -> bytes:
    return tag.encode() + b"\0\1" + encoded


def statement_digest(tag: str, encoded: bytes) -> bytes:
    return sha256(signed_text(tag, encoded))


def merkle_root(leaves: Iterable[bytes]) -> bytes:
    # Only the roots of full subtrees are kept, since a block can have millions of leaves.
    peaks: list[bytes] = []
    for count, leaf in enumerate(leaves, 1):
        digest = sha256(b"\0" + leaf)
        while count % 2 == 0:
            digest = sha256(b"\1" + peaks.pop() + digest)
            count //= 2
        peaks.append(digest)
    root = peaks.pop() if peaks else sha256(b"")
    while peaks:
        root = sha256(b"\1" + peaks.pop() + root)
    return root


def path_leads_to(root: bytes, leaf: bytes, index: int, size: int, path: list[bytes]) -> bool:
    if index >= size:
        return False
    on_the_right: list[bool] = []
    while size > 1:
        split = 1 << ((size - 1).bit_length() - 1)
        on_the_right.append(index >= split)
        index, size = (index - split, size - split) if index >= split else (index, split)
    if len(path) != len(on_the_right):
        return False
    digest = sha256(b"\0" + leaf)
    for sibling, is_right in zip(path, reversed(on_the_right), strict=True):
        digest = sha256(b"\1" + (sibling + digest if is_right else digest + sibling))
    return digest == root


def root_from_leaves(leaves: list[tuple[int, bytes]], size: int, hidden: list[bytes]) -> bytes | None:
    """`hidden` has the roots of the largest subtrees with none of these leaves, from left to right."""
    indexes = [index for index, _ in leaves]
    if not leaves or indexes != sorted(set(indexes)) or indexes[-1] >= size:
        return None
    unused = hidden[::-1]

    def root(first: int, end: int) -> bytes:
        place = bisect_left(indexes, first)
        if place == len(indexes) or indexes[place] >= end:
            return unused.pop()
        if end - first == 1:
            return sha256(b"\0" + leaves[place][1])
        split = first + (1 << ((end - first - 1).bit_length() - 1))
        return sha256(b"\1" + root(first, split) + root(split, end))

    try:
        digest = root(0, size)
    except IndexError:
        return None
    return None if unused else digest


def has_small_order(point: bytes) -> bool:
    # Dropping the sign and reducing y also catches the non-canonical spellings.
    return int.from_bytes(point, "little") % 2**255 % FIELD_PRIME in SMALL_ORDER_YS


def verifies(key: bytes, message: bytes, signature: bytes) -> bool:
    # OpenSSL uses the cofactorless equation, but accepts points of small order.
    if has_small_order(key) or has_small_order(signature[:32]):
        return False
    if int.from_bytes(signature[32:], "little") >= GROUP_ORDER:
        return False
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


# Neighbouring blocks share all of their certificates but the last.
certifies = lru_cache(maxsize=64)(verifies)


@dataclass(frozen=True)
class Signed(Generic[T]):
    """A statement whose signature is not checked yet."""

    statement: T
    encoded: bytes
    links: list[tuple[bytes, bytes]]
    signature: bytes

    def verify(self, tag: str, key: bytes) -> T:
        require(verifies(key, signed_text(tag, self.encoded), self.signature), f"a {tag} signature is wrong")
        return self.statement

    def verify_at(self, tag: str, block_key: bytes, period: int) -> T:
        require(period < 1 << 36, "a period is beyond the block key")
        parent = block_key
        for depth, (key, certificate) in enumerate(self.links):
            message = b"custos/block-key\0" + bytes([depth]) + u64be(period >> (6 * (5 - depth))) + key
            require(certifies(parent, message, certificate), "a block key's certificate is wrong")
            parent = key
        return self.verify(tag, parent)


def read_signed(r: Reader, read: Callable[[Reader], T], levels: int = 0) -> Signed[T]:
    r.version()
    start = r.position
    statement = read(r)
    return Signed(statement, r.since(start), [(r.key(), r.raw(64)) for _ in range(levels)], r.raw(64))


def read_block_signed(r: Reader, read: Callable[[Reader], T]) -> Signed[T]:
    return read_signed(r, read, KEY_TREE_LEVELS)
