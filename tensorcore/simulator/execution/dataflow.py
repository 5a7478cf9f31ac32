"""Static facts about a function's registers, which decide what the bounds and race checks cover."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from tensorcore.simulator.execution.syntax import Address, DestinationPair, Name, Operand, Statement

_RETRYING_ATOMICS = {"cas", "min", "max"}


def iterate_names(operands: Operand) -> Iterator[Name]:
    for operand in operands:
        if isinstance(operand, Name):
            yield operand
        elif isinstance(operand, list | DestinationPair):
            yield from iterate_names(operand)


def _iterate_all_names(item: object) -> Iterator[Name]:
    """Unlike `iterate_names`, also yield those in addresses and guards."""
    if isinstance(item, Name):
        yield item
    elif isinstance(item, list | tuple):
        for member in item:
            yield from _iterate_all_names(member)


def is_copy(statement: Statement) -> bool:
    return statement.opcode.startswith("mov.") and [*map(type, statement.operands)] == [Name, Name]


def find_reachable(roots: Iterable[Hashable], edges: Iterable[tuple[Hashable, Hashable]]) -> set[Hashable]:
    successors = defaultdict(list)
    for source, destination in edges:
        successors[source].append(destination)
    queue = list(roots)
    reachable = set()
    while queue:
        reachable.add(node := queue.pop())
        queue += successors.pop(node, [])
    return reachable


class Dataflow:
    """Registers are identified by `get_key`, and are related only by copies."""

    def __init__(self, statements: list[Statement], get_key: Callable[[Name], Hashable]) -> None:
        self._get_key = get_key
        self._statements = statements
        wgmmas = [statement.operands for statement in statements if statement.opcode.startswith("wgmma.mma")]
        a_fragments = [a for operands in wgmmas for a in operands[1:2] if isinstance(a, list)]
        copies = [self.list_keys(statement.operands) for statement in statements if wgmmas and is_copy(statement)]
        #: The accumulator operands of wgmmas.
        self.accumulators = {key for operands in wgmmas for key in self.list_keys(operands[:1])}
        #: The accumulators, and transitively the destinations of their copies.
        self.wgmma_results = find_reachable(self.accumulators, ((source, out) for out, source in copies))
        #: The accumulators and A fragments, and transitively the sources of their copies.
        self.wgmma_inputs = find_reachable(
            [*self.accumulators, *self.list_keys(a_fragments)], ((out, source) for out, source in copies)
        )

        conversions = [self.list_keys(item.operands) for item in statements if item.opcode.startswith("cvta.")]
        self._conversion_sources = {keys[0]: keys[1] for keys in conversions if len(keys) == 2}
        self._retried_addresses = {
            self._get_address_key(operand)
            for statement in statements
            if statement.opcode.startswith(("atom.", "red.")) and _RETRYING_ATOMICS & set(statement.opcode.split("."))
            for operand in statement.operands
            if isinstance(operand, Address)
        }

    def list_keys(self, operands: Operand) -> list[Hashable]:
        return [self._get_key(name) for name in iterate_names(operands)]

    @functools.cached_property
    def _mention_counts(self) -> Counter[str]:
        names = _iterate_all_names([(statement.operands, statement.guard) for statement in self._statements])
        return Counter(name.text for name in names)

    def is_never_read(self, destination: Operand) -> bool:
        """Return whether no other operand names the register that a statement writes."""
        return isinstance(destination, Name) and self._mention_counts[destination.text] == 1

    def _get_address_key(self, address: Address) -> Hashable:
        base = self._get_key(address.base) if isinstance(address.base, Name) else address.base
        return self._conversion_sources.get(base, base), address.offset

    def is_speculative_load(self, address: Address) -> bool:
        """Return whether an atomic `cas`, `min` or `max` uses `address`, and so tolerates a stale load from it."""
        return bool(self._retried_addresses) and self._get_address_key(address) in self._retried_addresses
