"""Blocks, heads, receipts and findings. Each `read_` function returns only what it has found valid."""

from collections.abc import Iterator
from typing import NamedTuple

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from crypto import merkle_root, read_block_signed, read_signed, statement_digest, tagged, u64be
from encoding import KIB, MAX_NUMBER, MIB, BlockId, Invalid, NodeId, Reader, Span, decode, require
from roster import Keys

MAX_BODY = 8 * MIB
MAX_BLOCK = 8 * MIB + 64 * KIB
UNCLEAN, RECOVERED, STOP, DROPPED, CLOSED, REWRITTEN, ENCRYPTED = 1, 2, 4, 8, 16, 32, 64
ENCRYPTED_VERSION = b"\2"
NONCE_BYTES, TAG_BYTES = 12, 16
# zstandard cannot bound one call's output, but this much input gives about 8 MiB at most.
ZSTD_STEP = 256


class Boot(NamedTuple):
    number: int
    first_block: int
    nonce: bytes


class Summary(NamedTuple):
    records: int
    length: int
    earliest: int
    latest: int
    root: bytes


class Header(NamedTuple):
    node: NodeId
    boot: Boot
    number: int
    flags: int
    previous: bytes
    body: Summary
    digest: bytes

    @property
    def id(self) -> BlockId:
        return BlockId(self.number, self.digest)


class Block(NamedTuple):
    header: Header
    numbers: dict[str, Span]


class Head(NamedTuple):
    header: Header
    challenge: bytes
    offer: bytes


class Response(NamedTuple):
    node: NodeId
    offered: dict[int, bytes]
    lost: Span | None


class Receipt(NamedTuple):
    auditor: NodeId
    origin: NodeId
    last: BlockId
    time: int

    def ends_with(self, header: Header) -> bool:
        return self.origin == header.node and self.last == header.id


class Finding(NamedTuple):
    shows: str
    node: NodeId
    blocks: Span
    version: int = 1


class EncryptedBlock(NamedTuple):
    header: Header
    key_hash: bytes
    ciphertext: bytes


def parse_header(r: Reader, keys: Keys) -> Header:
    start = r.position
    keys.read_fleet(r)
    node, boot = r.node_id(), Boot(r.integer(), r.integer(), r.raw(16))
    number, flags, previous = r.integer(), r.integer(32), r.digest()
    body = Summary(r.integer(), r.integer(), r.integer(), r.integer(), r.digest())
    return Header(node, boot, number, flags, previous, body, statement_digest("custos/header", r.since(start)))


def check_header(header: Header, keys: Keys, ignore_closing: bool = False) -> Header:
    require(1 <= header.boot.first_block <= header.number, "a header lies before its boot")
    require(1 <= header.body.records <= header.body.length <= MAX_BODY, "a header's sizes are out of range")
    closed = keys.of(header.node).closed
    if closed is not None and not ignore_closing:
        require(header.number < closed.number or header.id == closed, "a header lies beyond its generation's end")
    return header


def read_header(r: Reader, keys: Keys, ignore_closing: bool = False) -> Header:
    signed = read_block_signed(r, lambda r: parse_header(r, keys))
    header = check_header(signed.statement, keys, ignore_closing)
    return signed.verify_at("custos/header", keys.of(header.node).block_key, header.number)


def read_head(r: Reader, keys: Keys) -> Head:
    def parse(r: Reader) -> Head:
        header = parse_header(r, keys)
        _boot, _serial, _time, _watermark, _pending = (r.integer() for _ in range(5))
        return Head(header, r.digest(), r.digest())

    signed = read_block_signed(r, parse)
    header = check_header(signed.statement.header, keys)
    return signed.verify_at("custos/head", keys.of(header.node).block_key, header.number + 1)


def decompress(compressed: bytes, length: int) -> bytes:
    # The format sets no limit on the window, and the library's default is 128 MiB.
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
    body = bytearray()
    position = 0
    while position < len(compressed):
        frame = decompressor.decompressobj()
        while not frame.eof:
            piece = compressed[position : position + ZSTD_STEP]
            require(len(piece) > 0, "a zstd frame is cut short")
            position += len(piece)
            try:
                body += frame.decompress(piece)
            except zstandard.ZstdError:
                raise Invalid("a body does not decompress") from None
            require(len(body) <= length, "a body is longer than its header says")
        position -= len(frame.unused_data)
    require(len(body) == length, "a body is shorter than its header says")
    return bytes(body)


def leaf(salt: bytes, number: int, time: int, source: str, record: bytes) -> bytes:
    require(1 <= number <= MAX_NUMBER, "a record's number is out of range")
    require(len(record) <= MIB, "a record is too long")
    return salt + u64be(number) + u64be(time) + bytes([len(source)]) + source.encode() + record


def summarize(body: bytes) -> tuple[Summary, dict[str, Span]]:
    """Also gives each source's record numbers."""
    r = Reader(body)
    # The library's nonce is the block counter followed by the nonce of RFC 8439.
    keystream = Cipher(algorithms.ChaCha20(r.raw(32), bytes(16)), mode=None).encryptor()
    first_numbers: dict[str, int] = {}
    next_numbers: dict[str, int] = {}
    times: list[int] = []

    def leaves() -> Iterator[bytes]:
        while not r.at_end():
            source, number, time, lengths, data = r.name(), r.integer(), r.integer(), Reader(r.blob()), Reader(r.blob())
            require(next_numbers.get(source, number) == number, "a run does not follow the one before it")
            require(not lengths.at_end(), "a run has no record")
            first_numbers.setdefault(source, number)
            while not lengths.at_end():
                yield leaf(keystream.update(bytes(16)), number, time, source, data.raw(lengths.integer()))
                times.append(time)
                number += 1
            require(data.at_end(), "a run's lengths do not cover its data")
            next_numbers[source] = number

    root = merkle_root(leaves())
    numbers = {source: Span(first, next_numbers[source] - 1) for source, first in first_numbers.items()}
    return Summary(len(times), len(body), min(times, default=0), max(times, default=0), root), numbers


def check_body(header: Header, compressed: bytes) -> Block:
    summary, numbers = summarize(decompress(compressed, header.body.length))
    require(summary == header.body, f"block {header.number} does not match its header")
    return Block(header, numbers)


def check_block(data: bytes, keys: Keys, ignore_closing: bool = False) -> Block:
    require(len(data) <= MAX_BLOCK, "a block is too large")
    return check_body(*decode(data, lambda r: (read_header(r, keys, ignore_closing), r.blob())))


def read_encrypted_block(r: Reader, keys: Keys, ignore_closing: bool = False) -> EncryptedBlock:
    """What follows the version byte."""

    def parse_envelope(r: Reader) -> tuple[bytes, bytes, bytes]:
        header_digest, _epoch, _wrapped_key = r.digest(), r.integer(32), r.raw(80)
        return header_digest, r.digest(), r.digest()

    start = r.position
    header = read_header(r, keys, ignore_closing)
    # The header's signature ends with its period's key, that key's certificate, and the signature itself.
    period_key = r.since(start)[-160:-128]
    body = Reader(r.blob())
    require(len(body.data) <= MAX_BLOCK, "a block is too large")
    header_digest, key_hash, ciphertext_hash = read_signed(body, parse_envelope).verify("custos/envelope", period_key)
    require(header_digest == header.digest and header.flags & ENCRYPTED != 0, "an envelope is not its header's")
    ciphertext = body.data[body.position :]
    require(ciphertext_hash == tagged("custos/ciphertext", ciphertext), "a ciphertext does not match its envelope")
    return EncryptedBlock(header, key_hash, ciphertext)


def decrypt(ciphertext: bytes, key: bytes) -> bytes:
    require(len(ciphertext) >= TAG_BYTES + NONCE_BYTES, "a ciphertext is cut short")
    try:
        return ChaCha20Poly1305(key).decrypt(ciphertext[-NONCE_BYTES:], ciphertext[:-NONCE_BYTES], None)
    except InvalidTag:
        raise Invalid("a ciphertext does not decrypt") from None


def conflict(a: Header, b: Header) -> bool:
    low, high = (a, b) if a.number <= b.number else (b, a)
    if low.number == high.number:
        return low != high
    if high.number == low.number + 1 and high.previous != low.digest:
        return True
    return low.boot != high.boot and not (high.boot.number > low.boot.number and high.boot.first_block > low.number)


def read_receipt(r: Reader, keys: Keys) -> Receipt:
    """Bundles, expiries and proofs all take only another node's receipt for blocks that it held."""

    def parse(r: Reader) -> Receipt:
        keys.read_fleet(r)
        auditor, origin, _origin_boot, blocks = r.node_id(), r.node_id(), r.raw(16), r.span()
        require(auditor.name != origin.name, "a receipt is the node's own")
        require(r.case(2) == 0, "a receipt only notes a loss")
        _before, last = r.digest(), r.digest()
        return Receipt(auditor, origin, BlockId(blocks.last, last), r.integer())

    signed = read_signed(r, parse)
    return signed.verify("custos/receipt", keys.of(signed.statement.auditor).identity_key)


def read_response(r: Reader, keys: Keys) -> Response:
    head = read_head(r, keys)
    start = r.position
    offered: dict[int, bytes] = {}
    lost = None
    match r.case(3):
        case 1:
            first, digests = r.integer(), r.items(Reader.digest)
            require(first >= 1 and 1 <= len(digests) <= 256, "an offer is out of range")
            offered = dict(enumerate(digests, first))
        case 2:
            lost, _loss = r.span(), r.case(2)
    require(head.offer == statement_digest("custos/offer", r.since(start)), "an offer is not its head's")
    require((lost.last if lost else max(offered, default=0)) <= head.header.number, "an offer ends above its head")
    return Response(head.header.node, offered, lost)


def read_sighting(r: Reader, keys: Keys) -> Header:
    return read_header(r, keys) if r.case(2) == 0 else read_head(r, keys).header


def read_bad_block(r: Reader, keys: Keys) -> Finding:
    response, number, data = read_response(r, keys), r.integer(), r.blob()
    require(response.offered.get(number) == tagged("custos/block", data), "a finding's block was not offered")
    require(len(data) <= MAX_BLOCK and data[:1] <= b"\2", "a finding's block is too large or of a later version")
    is_encrypted = data.startswith(ENCRYPTED_VERSION)
    try:
        if is_encrypted:
            header = decode(data[1:], lambda r: read_encrypted_block(r, keys, ignore_closing=True)).header
        else:
            header = check_block(data, keys, ignore_closing=True).header
    except Invalid:
        pass
    else:
        require((header.node, header.number) != (response.node, number), "a finding's block is valid")
    return Finding("tampered", response.node, Span(number, number), 2 if is_encrypted else 1)


def read_bad_body(r: Reader, keys: Keys) -> Finding:
    (header, key_hash, ciphertext), key = read_encrypted_block(r, keys), r.key()
    require(key_hash == tagged("custos/body-key", key), "a finding's key is not the one that the envelope names")
    try:
        check_body(header, decrypt(ciphertext, key))
    except Invalid:
        return Finding("tampered", header.node, Span(header.number, header.number), 2)
    raise Invalid("a finding's body is valid")


def read_regression(r: Reader, keys: Keys) -> Finding:
    quoted = read_sighting(r, keys)
    start = r.position
    keys.read_fleet(r)
    _auditor, _target, _nonce, known = r.node_id(), r.node_id(), r.raw(16), r.option(Reader.block_id)
    challenge = statement_digest("custos/challenge", r.since(start))
    head = read_head(r, keys)
    is_answer = head.header.node == quoted.node and known == quoted.id and head.challenge == challenge
    require(is_answer and head.header.number < quoted.number, "a finding shows no regression")
    return Finding("fork", quoted.node, Span(head.header.number + 1, quoted.number))


def read_finding(r: Reader, keys: Keys) -> Finding:
    match r.case(7):
        case 0:
            return read_bad_block(r, keys)
        case 1:
            response = read_response(r, keys)
            if response.lost is None:
                raise Invalid("a finding shows no loss")
            return Finding("missing", response.node, response.lost)
        case 2:
            a, b = read_sighting(r, keys), read_sighting(r, keys)
            require(a.node == b.node and conflict(a, b), "a finding shows no conflict")
            return Finding("fork", a.node, Span(min(a.number, b.number), max(a.number, b.number)))
        case 3:
            return read_regression(r, keys)
        case 6:
            return read_bad_body(r, keys)
        case kind:
            flag, shows = (UNCLEAN, "unclean-restart") if kind == 4 else (DROPPED, "records-dropped")
            header = read_header(r, keys)
            require(header.flags & flag != 0, f"a finding shows no {shows}")
            return Finding(shows, header.node, Span(header.number, header.number))
