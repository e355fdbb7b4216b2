"""Version 2 of a proof: chosen records of one or more logs."""

import sys
from dataclasses import dataclass
from itertools import pairwise

from crypto import root_from_leaves
from encoding import MAX_NUMBER, MIB, Reader, require
from roster import Keys, read_proof_keys
from statements import DROPPED, RECOVERED, UNCLEAN, Header, leaf, parse_header, read_header, read_receipt

EXCERPT_VERSION = b"\2"
MAX_EXCERPT = 64 * MIB
OPENED, PASSED = range(2)


@dataclass
class Shown:
    index: int
    source: str
    number: int
    time: int
    record: bytes
    salt: bytes


@dataclass
class Link:
    header: Header
    records: list[Shown]


@dataclass
class Range:
    """Records of one source with no number absent between them."""

    first: Shown
    last: Shown
    first_link: int
    last_link: int


def read_link(r: Reader, keys: Keys) -> Link:
    if r.case(2) == PASSED:
        return Link(parse_header(r, keys), [])
    header = read_header(r, keys)
    records = r.items(lambda r: Shown(r.integer(), r.name(), r.integer(), r.integer(), r.blob(), r.raw(16)))
    require(all(1 <= it.number <= MAX_NUMBER and len(it.record) <= MIB for it in records), "a record is out of range")
    leaves = [(it.index, leaf(it.salt, it.number, it.time, it.source, it.record)) for it in records]
    root = root_from_leaves(leaves, header.body.records, r.items(Reader.digest))
    require(root == header.body.root, "a record is not signed")
    return Link(header, records)


def read_stretch(r: Reader, keys: Keys) -> tuple[list[Link], int]:
    """Also gives the number of the last block that a receipt covers."""
    links = r.items(lambda r: read_link(r, keys))
    require(bool(links) and bool(links[0].records), "a stretch does not begin with a record")
    for before, after in pairwise(link.header for link in links):
        is_next = (after.node, after.number) == (before.node, before.number + 1)
        require(is_next and after.previous == before.digest, "a header does not follow the one before it")
    numbers = {link.header.id: link.header.number for link in links}
    witnessed = 0
    for receipt in r.items(lambda r: read_receipt(r, keys)):
        require(receipt.origin == links[0].header.node and receipt.last in numbers, "a receipt is for other blocks")
        witnessed = max(witnessed, numbers[receipt.last])
    require(bool(links[-1].records) or witnessed == links[-1].header.number, "no receipt ends with the last header")
    return links, witnessed


def read_part(r: Reader, fleet: bytes) -> list[tuple[list[Link], int]]:
    keys = read_proof_keys(r, fleet)
    stretches = r.items(lambda r: read_stretch(r, keys))
    require(bool(stretches), "a part has no record")
    return stretches


def ranges(links: list[Link]) -> list[Range]:
    found: list[Range] = []
    latest: dict[str, Range] = {}
    for place, link in enumerate(links):
        for shown in link.records:
            current = latest.get(shown.source)
            if current is not None and current.last.number + 1 == shown.number:
                current.last, current.last_link = shown, place
            else:
                latest[shown.source] = Range(shown, shown, place, place)
                found.append(latest[shown.source])
    return found


def position(header: Header) -> tuple[str, int, int]:
    return header.node.name, header.node.generation, header.number


def read_excerpt(r: Reader, fleet: bytes) -> str:
    require(r.raw(1) == EXCERPT_VERSION, "the proof has another version")
    stretches = [stretch for part in r.items(lambda r: read_part(r, fleet)) for stretch in part]
    require(bool(stretches), "the proof has no record")
    for (before, _), (after, _) in pairwise(stretches):
        require(position(before[-1].header) < position(after[0].header), "the blocks are not in order")
    require(r.at_end(), "bytes follow the proof")

    has_caveats = False
    for links, witnessed in stretches:
        node = links[0].header.node.name
        for link in links:
            has_caveats |= bool(link.records) and (link.header.flags & RECOVERED != 0 or link.header.number > witnessed)
            for it in link.records:
                print(f"{node} sealed as record {it.number} of {it.source}: {it.record!r}", file=sys.stderr)
        for span in ranges(links):
            has_caveats |= any(link.header.flags & DROPPED for link in links[span.first_link : span.last_link + 1])
            has_caveats |= any(link.header.flags & UNCLEAN for link in links[span.first_link + 1 : span.last_link + 1])
            first, last = span.first, span.last
            times = f"from {first.time} to {last.time} µs since 1970"
            print(f"{node}, {first.source}: {first.number}-{last.number} are complete, {times}.", file=sys.stderr)
    return "VERIFIED WITH CAVEATS" if has_caveats else "VERIFIED"
