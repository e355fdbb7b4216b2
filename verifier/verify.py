"""Checks Custos bundles and proofs, as docs/formats.md describes them. It does not check SGX quotes."""

import argparse
import hashlib
import re
import sys
from dataclasses import dataclass, field
from typing import BinaryIO

from crypto import path_leads_to, read_signed, tagged
from encoding import KIB, MAX_NUMBER, MIB, Invalid, NodeId, Reader, Span, decode, require
from excerpt import EXCERPT_VERSION, MAX_EXCERPT, read_excerpt
from roster import check_roster_file, read_proof_keys
from statements import (
    CLOSED,
    DROPPED,
    ENCRYPTED_VERSION,
    RECOVERED,
    REWRITTEN,
    STOP,
    UNCLEAN,
    Finding,
    Header,
    check_block,
    conflict,
    leaf,
    parse_header,
    read_finding,
    read_head,
    read_header,
    read_receipt,
)

BUNDLE_MAGIC = b"custos-bundle\n"
PROOF_MAGIC = b"custos-proof\n"
MAX_ENTRY = 8 * MIB + 128 * KIB
MAX_PROOF = 9 * MIB + 64 * KIB
ROSTER, LOG, BLOCK, GAP, RECEIPT, FINDING, HEAD, SEAL, ATTESTATION, EXPIRY, INQUIRY, OPEN_END = range(12)
HOLDER_OFFLINE, NO_COPY, LOST, TAMPERED, EXPIRED, UNREADABLE = range(6)
PASSING_VERDICTS = {"VERIFIED", "VERIFIED WITH CAVEATS", "EXCERPT"}


@dataclass
class Log:
    """What the entries so far have said about one generation."""

    node: NodeId
    first: int
    next_number: int
    last: Header | None = None
    has_head: bool = False
    expired_up_to: int = 0
    findings: set[Finding] = field(default_factory=set)
    last_gap: int = 0
    # For each source, its highest record number and the last block that has any of its records.
    reached: dict[str, tuple[int, int]] = field(default_factory=dict)

    def keeps_order(self, source: str, numbers: Span, block: int) -> bool:
        is_known = source in self.reached or self.first == 1
        highest, last_block = self.reached.get(source, (0, 0))
        self.reached[source] = (max(highest, numbers.last), block)
        may_skip = not is_known or self.last_gap > last_block
        return numbers.first > highest if may_skip else numbers.first == highest + 1

    def account_for(self, first: int, last: int) -> None:
        require(not self.has_head, "a block or gap follows the head")
        require(first == self.next_number, f"block {self.next_number} is due, not {first}")
        self.next_number = last + 1


class Bundle:
    """Takes the entries after the roster one at a time, and keeps no block."""

    def __init__(self, roster_file: bytes, fleet: bytes) -> None:
        self.roster, self.keys = check_roster_file(roster_file, fleet)
        self.log: Log | None = None
        self.version = 1
        self.logs = 0
        self.blocks = 0
        self.flags = 0
        self.shown: set[str] = set()
        self.gap_causes: set[int] = set()
        self.expiry_dates: list[tuple[str, int]] = []
        self.dates_before_expired: list[tuple[str, int]] = []
        self.has_inquiry = False
        self.has_open_end = False
        self.has_window = False
        self.is_excerpt = False
        self.is_sealed = False

    def take(self, r: Reader, digest_so_far: bytes) -> None:
        kind = r.case(12)
        require(kind != ROSTER, "the roster comes twice")
        if kind == INQUIRY:
            self.take_inquiry(r)
        elif kind == LOG:
            self.take_log(r)
        elif kind == SEAL:
            self.take_seal(r, digest_so_far)
        elif self.log is None:
            raise Invalid("an entry comes before any log")
        elif kind == OPEN_END:
            self.has_open_end = True
        else:
            {
                BLOCK: self.take_block,
                GAP: self.take_gap,
                RECEIPT: self.take_receipt,
                FINDING: self.take_finding,
                HEAD: self.take_head,
                ATTESTATION: self.take_attestation,
                EXPIRY: self.take_expiry,
            }[kind](r, self.log)

    def take_inquiry(self, r: Reader) -> None:
        require(not self.has_inquiry and self.log is None, "an inquiry comes twice, or after a log")
        self.has_inquiry = True
        self.is_excerpt |= r.boolean()
        self.has_window = r.option(lambda r: (r.integer(), r.integer())) is not None
        _compromised_at = r.option(Reader.integer)

    def ends_early(self) -> bool:
        if self.log is None:
            return False
        closed = self.keys.of(self.log.node).closed
        return closed is not None and self.log.next_number <= closed.number

    def warn_of_unknown_end(self) -> None:
        log = self.log
        if log is None or log.last is None or log.last.flags & CLOSED:
            return
        if self.keys.of(log.node).closed is not None and not self.ends_early():
            is_known = log.last.flags & STOP != 0 and log.last.number + 1 == log.next_number
        else:
            is_known = not self.has_open_end and (log.has_head or self.has_window)
        if not is_known:
            print(f"The end of {log.node.name}, generation {log.node.generation}, is unknown.", file=sys.stderr)

    def take_log(self, r: Reader) -> None:
        node, first = r.node_id(), r.integer()
        self.keys.of(node)
        require(1 <= first <= MAX_NUMBER, "a log's first block is out of range")
        if self.log is not None:
            require(node.name == self.log.node.name, "the logs have different names")
            require(node.generation > self.log.node.generation, "the logs' generations do not rise")
        self.is_excerpt |= self.ends_early()
        self.warn_of_unknown_end()
        self.log = Log(node, first, first)
        self.logs += 1
        self.is_excerpt |= first > 1

    def take_block(self, r: Reader, log: Log) -> None:
        data = r.blob()
        if data == ENCRYPTED_VERSION:
            require(self.version == 1, "the version is stated twice")
            self.version = 2
            return
        header, numbers = check_block(data, self.keys)
        require(header.node == log.node, "a block is another log's")
        log.account_for(header.number, header.number)
        if log.last is not None and conflict(log.last, header):
            self.shown.add("fork")
        for source, span in numbers.items():
            if not log.keeps_order(source, span, header.number):
                self.shown.add("fork")
        log.last = header
        self.blocks += 1
        self.flags |= header.flags

    def take_gap(self, r: Reader, log: Log) -> None:
        gap, cause = r.span(), r.case(6 if self.version == 2 else 5)
        log.account_for(gap.first, gap.last)
        log.last_gap = gap.last
        if cause in (LOST, TAMPERED):
            shows = "missing" if cause == LOST else "tampered"
            spans = (finding.blocks for finding in log.findings if finding.shows == shows)
            require(any(span.first <= gap.first and gap.last <= span.last for span in spans), "a gap has no finding")
        elif cause == EXPIRED:
            require(gap.last <= log.expired_up_to, "a gap has no expiry")
            if log.last is not None:
                self.dates_before_expired.append((log.node.name, log.last.body.latest))
        self.gap_causes.add(cause)

    def take_receipt(self, r: Reader, log: Log) -> None:
        receipt = read_receipt(r, self.keys)
        require(log.last is not None and receipt.ends_with(log.last), "a receipt does not end with the last block")

    def take_finding(self, r: Reader, log: Log) -> None:
        finding = read_finding(r, self.keys)
        require(finding.node == log.node, "a finding is about another log")
        require(finding.version <= self.version, "a finding of version 2 comes unannounced")
        log.findings.add(finding)
        self.shown.add(finding.shows)

    def take_head(self, r: Reader, log: Log) -> None:
        header = read_head(r, self.keys).header
        require(header == log.last and log.next_number == header.number + 1, "a head is not that of the log's end")
        log.has_head = True

    def take_attestation(self, r: Reader, log: Log) -> None:
        digest = tagged("custos/attestation", r.blob())
        require(digest == self.keys.of(log.node).attestation, "an attestation is not this generation's")
        print(f"The SGX quote of {log.node.name}, generation {log.node.generation}, was not checked.", file=sys.stderr)

    def take_expiry(self, r: Reader, log: Log) -> None:
        require(log.expired_up_to == 0, "a log has two expiries")
        receipt, last = read_receipt(r, self.keys), read_header(r, self.keys)
        require(last.node == log.node, "an expiry is another log's")
        require(receipt.ends_with(last), "an expiry's receipt does not end with its header")
        log.expired_up_to = last.number
        self.expiry_dates.append((log.node.name, max(receipt.time, last.body.latest)))

    def take_seal(self, r: Reader, digest_so_far: bytes) -> None:
        seal = read_signed(r, lambda r: (r.name(), r.integer(), r.digest()))
        name, time, contents = seal.statement
        key = next((party.key for party in self.roster.readers if party.name == name and not party.revoked), None)
        if key is None:
            raise Invalid(f"the reader {name} is unknown or revoked")
        seal.verify("custos/bundle", key)
        require(contents == digest_so_far, "the seal is for other contents")
        for node, date in self.expiry_dates:
            require(self.roster.retention.is_due(node, date, time), "an expiry is not due")
        if any(self.roster.retention.is_young(node, date, time) for node, date in self.dates_before_expired):
            self.gap_causes.add(NO_COPY)
        self.is_sealed = True

    def verdict(self) -> str:
        has_drops = self.flags & DROPPED != 0
        if self.shown & {"tampered", "missing", "fork"}:
            return "FINDINGS"
        if self.gap_causes == {EXPIRED} and not self.has_open_end and not has_drops:
            return "EXPIRED"
        if self.log is None or self.blocks == 0:
            return "EMPTY"
        if self.gap_causes or self.has_open_end or has_drops:
            return "INCOMPLETE"
        if self.is_excerpt or self.ends_early() or self.logs < len(self.keys.generations[self.log.node.name]):
            return "EXCERPT"
        if "unclean-restart" in self.shown or self.flags & (UNCLEAN | RECOVERED | REWRITTEN):
            return "VERIFIED WITH CAVEATS"
        return "VERIFIED"


def check_bundle(file: BinaryIO, fleet: bytes) -> str:
    decode(file.read(1), Reader.version)
    contents = hashlib.sha256(BUNDLE_MAGIC + b"\1")

    def next_entry() -> bytes:
        prefix = file.read(4)
        require(len(prefix) == 4, "the bundle ends before its seal")
        length = int.from_bytes(prefix, "big")
        require(length <= MAX_ENTRY, "an entry is too large")
        entry = file.read(length)
        require(len(entry) == length, "an entry is cut short")
        contents.update(prefix + entry)
        return entry

    def read_roster_entry(r: Reader) -> bytes:
        require(r.integer() == ROSTER, "the roster does not come first")
        return r.blob()

    bundle = Bundle(decode(next_entry(), read_roster_entry), fleet)
    while not bundle.is_sealed:
        digest_so_far = contents.digest()
        r = Reader(next_entry())
        bundle.take(r, digest_so_far)
        require(r.at_end(), "bytes follow an entry's value")
    require(not file.read(1), "bytes follow the seal")
    bundle.warn_of_unknown_end()
    return bundle.verdict()


def read_proof(r: Reader, fleet: bytes) -> str:
    r.version()
    keys = read_proof_keys(r, fleet)
    header = read_header(r, keys)
    source, number, time, record, salt = r.name(), r.integer(), r.integer(), r.blob(), r.raw(16)
    index, path = r.integer(), r.items(Reader.digest)
    record_leaf = leaf(salt, number, time, source, record)
    require(path_leads_to(header.body.root, record_leaf, index, header.body.records, path), "the record is not signed")

    chain = [header]
    for later in r.items(lambda r: parse_header(r, keys)):
        require(later.previous == chain[-1].digest, "a later header does not follow the one before it")
        chain.append(later)
    block_ids = {link.id for link in chain}
    receipts = r.items(lambda r: read_receipt(r, keys))
    for receipt in receipts:
        require(receipt.origin == header.node and receipt.last in block_ids, "a receipt is for other blocks")
    is_vouched_for = len(chain) == 1 or any(receipt.last == chain[-1].id for receipt in receipts)
    require(is_vouched_for, "no receipt ends with the last header")
    require(r.at_end(), "bytes follow the proof")
    shown = f"{header.node.name} sealed as record {number} of {source}, at {time} µs since 1970: {record!r}"
    print(shown, file=sys.stderr)
    return "VERIFIED" if receipts and not chain[0].flags & RECOVERED else "VERIFIED WITH CAVEATS"


def check_file(file: BinaryIO, fleet: bytes) -> str:
    magic = file.readline(len(BUNDLE_MAGIC))
    if magic == BUNDLE_MAGIC:
        return check_bundle(file, fleet)
    require(magic == PROOF_MAGIC, "the file is neither a bundle nor a proof")
    proof = file.read(MAX_EXCERPT)
    if proof.startswith(EXCERPT_VERSION):
        require(len(magic) + len(proof) <= MAX_EXCERPT, "the proof is too large")
        return decode(proof, lambda r: read_excerpt(r, fleet))
    require(len(magic) + len(proof) <= MAX_PROOF, "the proof is too large")
    return decode(proof, lambda r: read_proof(r, fleet))


def judge(path: str, fleet: bytes) -> tuple[str, int]:
    try:
        with open(path, "rb") as file:
            verdict = check_file(file, fleet)
    except Invalid as error:
        return f"FAILED: {error}", 1
    except OSError as error:
        # It gets a line like any other, so that lines and files stay in step.
        return f"ERROR: cannot read {path!a}: {error.strerror}", 2
    return verdict, 0 if verdict in PASSING_VERDICTS else 1


def fingerprint(text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise argparse.ArgumentTypeError("must be 64 hex digits")
    return bytes.fromhex(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleet", metavar="FINGERPRINT", type=fingerprint, help="the fleet id in hex")
    parser.add_argument("files", metavar="FILE", nargs="+", help="a bundle or a proof; each gets one verdict line")
    arguments = parser.parse_args()
    worst = 0
    for path in arguments.files:
        line, status = judge(path, arguments.fleet)
        print(line, flush=True)
        worst = max(worst, status)
    return worst


if __name__ == "__main__":
    sys.exit(main())
