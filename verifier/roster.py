"""Roster files and key lists: from a fleet id to the keys of its nodes."""

import ipaddress
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from crypto import Signed, merkle_root, path_leads_to, read_signed, tagged
from encoding import MIB, BlockId, Invalid, NodeId, Reader, decode, require

MAX_NODES = 20_000
MAX_ROSTER = 8 * MIB
DAY_MS = 86_400_000
TEN_MINUTES = 600_000_000
SGX = 1
LOGGER = 1
MAX_PASS_GENERATIONS = 256
ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|[a-z0-9._-]+):(?P<port>[0-9]{1,5})")


class Generation(NamedTuple):
    backend: int
    identity_key: bytes
    block_key: bytes
    enrolled: int
    attestation: bytes | None
    closed: BlockId | None


class Node(NamedTuple):
    name: str
    role: int
    revoked: bool
    transport_key: bytes
    has_parameters: bool
    generations: list[Generation]
    leaf: bytes


class Party(NamedTuple):
    name: str
    key: bytes
    revoked: bool
    addresses: list[str]


class Delegate(NamedTuple):
    name: str
    key: bytes
    revoked: bool
    name_pattern: str
    roles: list[int]
    expires: int


class Pass(NamedTuple):
    fleet: bytes
    delegation: int
    name: str
    listed_generations: int
    generations: list[Generation]


class KeyList(NamedTuple):
    fleet: bytes
    roster_version: int
    nodes: int
    root: bytes


class Retention(NamedTuple):
    terms: list[tuple[int | None, int]]
    holds: list[tuple[str, int]]

    def is_due(self, node: str, date: int, now: int) -> bool:
        holds = [since for name, since in self.holds if name == node]
        for index, (keep_ms, since) in enumerate(self.terms):
            if keep_ms is None or any(since >= hold for hold in holds):
                continue
            ends = holds + [next_since for _, next_since in self.terms[index + 1 : index + 2]]
            if date + keep_ms * 1000 <= min([now] + [end + TEN_MINUTES for end in ends]):
                return True
        return False

    def is_young(self, node: str, date: int, now: int) -> bool:
        keep_ms = next((keep_ms for keep_ms, _ in reversed(self.terms) if keep_ms is not None), 0)
        return not self.is_due(node, date, now) and date <= now + keep_ms * 1000 // 8


class Roster(NamedTuple):
    current_key: bytes
    version: int
    retention: Retention
    nodes: list[Node]
    collectors: list[Party]
    readers: list[Party]
    delegates: list[Delegate]


@dataclass(frozen=True)
class Keys:
    """All that is needed to check a node's statements."""

    fleet: bytes
    generations: dict[str, list[Generation]]

    def of(self, node: NodeId) -> Generation:
        generations = self.generations.get(node.name, [])
        require(node.generation <= len(generations), f"{node.name} has no generation {node.generation} in the roster")
        return generations[node.generation - 1]

    def read_fleet(self, r: Reader) -> None:
        require(r.digest() == self.fleet, "a statement is another fleet's")


def read_current_key(r: Reader, fleet: bytes) -> bytes:
    key = r.key()
    require(tagged("custos/fleet", key) == fleet, "the file is another fleet's")
    for _ in range(r.integer()):
        named_fleet, key = read_signed(r, lambda r: (r.digest(), r.key())).verify("custos/next-key", key)
        require(named_fleet == fleet, "a succession is another fleet's")
    return key


def read_parameters(r: Reader) -> bool:
    period, fanout, timeout, replicas, grace = r.integer(), r.integer(32), r.integer(), r.integer(32), r.integer()
    times_fit = 100 <= period <= DAY_MS and 10 <= timeout < period and grace <= 7 * DAY_MS
    require(times_fit and 1 <= fanout <= 64 and 1 <= replicas <= 32, "a parameter is out of range")
    return True


def read_address(r: Reader) -> None:
    match = ADDRESS.fullmatch(r.text())
    if match is None or int(match["port"]) > 65535:
        raise Invalid("an address is malformed")
    if match["ipv6"]:
        try:
            ipaddress.IPv6Address(match["ipv6"])
        except ValueError:
            raise Invalid("an IPv6 address is malformed") from None


def read_role(r: Reader) -> int:
    return r.case(3)


def read_generation(r: Reader) -> Generation:
    item = Generation(r.case(4), r.key(), r.key(), r.integer(), r.option(Reader.digest), r.option(Reader.block_id))
    require((item.attestation is not None) == (item.backend == SGX), "an attestation does not fit its back end")
    return item


def read_generations(r: Reader) -> list[Generation]:
    generations = r.items(read_generation)
    require(len(generations) >= 1, "a node has no generation")
    require(all(earlier.closed is not None for earlier in generations[:-1]), "an earlier generation is open")
    return generations


def read_node(r: Reader) -> Node:
    start = r.position
    name = r.name()
    encoded_name = r.since(start)
    role, revoked = read_role(r), r.boolean()
    require(len(r.items(read_address)) <= 8, "a node has too many addresses")
    transport_key, has_parameters = r.key(), r.option(read_parameters) is not None
    start = r.position
    generations = read_generations(r)
    return Node(name, role, revoked, transport_key, has_parameters, generations, encoded_name + r.since(start))


def require_sorted(names: list[str]) -> None:
    require(all(a < b for a, b in pairwise(names)), "nodes are out of order, or a name comes twice")


def read_nodes(r: Reader) -> list[Node]:
    nodes = r.items(read_node)
    require_sorted([node.name for node in nodes])
    return nodes


def read_party(r: Reader) -> Party:
    return Party(r.name(), r.key(), r.boolean(), r.items(Reader.text))


def read_delegate(r: Reader) -> Delegate:
    return Delegate(r.name(), r.key(), r.boolean(), r.text(), r.items(read_role), r.integer())


def read_roster(r: Reader, fleet: bytes) -> Roster:
    current_key, version, _issued = read_current_key(r, fleet), r.integer(), r.integer()
    read_parameters(r)
    terms = r.items(lambda r: (r.option(Reader.integer), r.integer()))
    holds = r.items(lambda r: (r.name(), r.integer()))
    _policy = r.items(Reader.digest), r.items(Reader.digest), r.integer(16), r.integer(16), r.items(Reader.text)
    members = read_nodes(r), r.items(read_party), r.items(read_party), r.items(read_delegate)
    return Roster(current_key, version, Retention(terms, holds), *members)


def check_signed_roster(data: bytes, fleet: bytes) -> Roster:
    signed = decode(data, lambda r: read_signed(r, lambda r: read_roster(r, fleet)))
    return signed.verify("custos/roster", signed.statement.current_key)


def read_key_list(r: Reader, fleet: bytes, key: bytes) -> KeyList:
    signed = read_signed(r, lambda r: KeyList(r.digest(), r.integer(), r.integer(), r.digest()))
    require(signed.statement.fleet == fleet, "the key list is another fleet's")
    return signed.verify("custos/key-list", key)


def matches(pattern: str, name: str) -> bool:
    # No regular expression: one with many stars could backtrack for ever.
    first, *pieces = pattern.split("*")
    if not pieces:
        return name == first
    if not name.startswith(first):
        return False
    rest = name[len(first) :]
    for piece in pieces[:-1]:
        if piece not in rest:
            return False
        rest = rest[rest.index(piece) + len(piece) :]
    return rest.endswith(pieces[-1])


def check_addendum(signed: Signed[tuple[bytes, list[Node]]], base: bytes, roster: Roster) -> list[Node]:
    require(len(roster.delegates) >= 1, "there is an addendum but no delegate")
    delegate = roster.delegates[-1]
    is_collector = any(party.key == delegate.key and not party.revoked for party in roster.collectors)
    require(is_collector and not delegate.revoked, "the delegate is revoked or no collector")
    base_digest, nodes = signed.verify("custos/addendum", delegate.key)
    require(base_digest == tagged("custos/base-roster", base), "the addendum is another roster's")
    require(len(nodes) >= 1, "the addendum is empty")
    for node in nodes:
        first = node.generations[0]
        is_new = len(node.generations) == 1 and first.closed is None and not node.revoked
        is_plain = first.backend != SGX and not node.has_parameters
        is_allowed = node.role in delegate.roles and matches(delegate.name_pattern, node.name)
        is_in_time = first.enrolled <= delegate.expires
        require(is_new and is_plain and is_allowed and is_in_time, f"the delegate may not enrol {node.name}")
    return nodes


def read_version_2(r: Reader, fleet: bytes) -> Roster:
    base = r.blob()
    roster = check_signed_roster(base, fleet)
    if r.boolean():
        expected = KeyList(fleet, roster.version, len(roster.nodes), merkle_root(node.leaf for node in roster.nodes))
        require(read_key_list(r, fleet, roster.current_key) == expected, "the key list is not the roster's")
    if r.at_end():
        return roster
    joined = check_addendum(read_signed(r, lambda r: (r.digest(), read_nodes(r))), base, roster)
    return roster._replace(nodes=roster.nodes + joined)


def read_passed_keys(r: Reader) -> Generation:
    backend, identity_key, block_key, enrolled, _seats = r.case(4), r.key(), r.key(), r.integer(), r.integer(32)
    return Generation(backend, identity_key, block_key, enrolled, None, None)


def read_pass(r: Reader) -> Pass:
    fleet, delegation, name = r.digest(), r.integer(32), r.name()
    require(len(r.items(read_address)) <= 8, "a pass has too many addresses")
    _transport_key, _site = r.key(), r.option(Reader.name)
    return Pass(fleet, delegation, name, r.integer(32), r.items(read_passed_keys))


def keys_with_pass(signed: Signed[Pass], roster: Roster, keys: Keys) -> Keys:
    require(signed.statement.delegation < len(roster.delegates), "the pass is of no delegate")
    delegate = roster.delegates[signed.statement.delegation]
    host = signed.verify("custos/pass", delegate.key)
    listed = keys.generations.get(host.name, [])
    is_allowed = matches(delegate.name_pattern, host.name) and (len(listed) > 0 or LOGGER in delegate.roles)
    follows = len(listed) == host.listed_generations and 1 <= len(host.generations) <= MAX_PASS_GENERATIONS
    is_plain = all(generation.backend != SGX for generation in listed + host.generations)
    is_in_time = all(generation.enrolled <= delegate.expires for generation in host.generations)
    is_valid = host.fleet == keys.fleet and is_allowed and follows and is_plain and is_in_time
    require(is_valid, f"the delegate may not give {host.name} this pass")
    return Keys(keys.fleet, keys.generations | {host.name: listed + host.generations})


def check_roster_file(data: bytes, fleet: bytes) -> tuple[Roster, Keys]:
    if not data.startswith(b"\3"):
        return check_roster_without_pass(data, fleet)
    inner, signed = decode(data[1:], lambda r: (r.blob(), read_signed(r, read_pass)))
    roster, keys = check_roster_without_pass(inner, fleet)
    return roster, keys_with_pass(signed, roster, keys)


def check_roster_without_pass(data: bytes, fleet: bytes) -> tuple[Roster, Keys]:
    require(len(data) <= MAX_ROSTER, "the roster is too large")
    is_version_2 = data.startswith(b"\2")
    roster = decode(data[1:], lambda r: read_version_2(r, fleet)) if is_version_2 else check_signed_roster(data, fleet)
    require(len(roster.nodes) <= MAX_NODES, "the roster has too many nodes")
    require_sorted(sorted(node.name for node in roster.nodes))
    transport_keys = [node.transport_key for node in roster.nodes]
    transport_keys += [party.key for party in roster.collectors + roster.readers]
    require(len(set(transport_keys)) == len(transport_keys), "two members share a transport key")
    return roster, Keys(fleet, {node.name: node.generations for node in roster.nodes})


def read_proof_keys(r: Reader, fleet: bytes) -> Keys:
    if r.case(2) == 0:
        return check_roster_file(r.blob(), fleet)[1]
    key_list = read_key_list(r, fleet, read_current_key(r, fleet))

    def read_listed_node(r: Reader) -> tuple[str, list[Generation]]:
        start = r.position
        name, generations = r.name(), read_generations(r)
        leaf, index, path = r.since(start), r.integer(), r.items(Reader.digest)
        require(path_leads_to(key_list.root, leaf, index, key_list.nodes, path), f"{name} is not in the key list")
        return name, generations

    nodes = r.items(read_listed_node)
    require_sorted([name for name, _ in nodes])
    return Keys(fleet, dict(nodes))
