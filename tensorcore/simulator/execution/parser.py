"""A recursive-descent parser from PTX text to a `Module`. It is independent of the instruction set."""

import math
import re
import struct
from collections.abc import Callable

from tensorcore.simulator.errors import PtxError, UnsupportedInstructionError
from tensorcore.simulator.execution.syntax import (
    TYPE_BITS,
    Address,
    DestinationPair,
    FloatLiteral,
    Function,
    Label,
    Module,
    Name,
    NegatedPredicate,
    Operand,
    Scope,
    SourceLocation,
    Statement,
    SymbolOffset,
    Variable,
)

MAX_NESTING_DEPTH = 64
MAX_VARIABLE_BYTES = 1 << 28

_TOKEN = re.compile(
    r"""\n | //.* | /\*(?s:.*?)(?:\*/|\Z) | "[^"\n]*"
    | \.(?:loc|file|version|target|address_size)[ \t].*  # these end with the line
    | \d+\.\d*(?:[eE][-+]?\d+)? | \.\w+ | (?:[\w$%.]|::)+ | [^\s\0]""",
    re.VERBOSE | re.ASCII,
)
_INTEGER = re.compile(r"(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?", re.ASCII)
_HEX_FLOAT = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", re.ASCII)
_DECIMAL_FLOAT = re.compile(r"\d+\.\d*([eE][-+]?\d+)?", re.ASCII)
_NAME = re.compile(r"[A-Za-z_$%]")
_LOCATION = re.compile(r"(?:\.loc|inlined_at)\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})", re.ASCII)
_FILE = re.compile(r'\.file\s+(\d{1,9})\s+"([^"]*)"', re.ASCII)
_SPACES = (".reg", ".param", ".local", ".shared", ".global", ".const")
_LINKAGE = (".visible", ".extern", ".weak", ".common")
_END = ""


def parse(text: str) -> Module:
    """Parse `text`. Raise `PtxError`, with the line number, on a syntax error."""
    return _Parser(text).parse_module()


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens: list[str] = []
        self.lines: list[int] = []
        line = 1
        for token in _TOKEN.findall(text):
            if token == "\n" or token.startswith(("//", "/*")):
                line += token.count("\n")
            else:
                self.tokens.append(token)
                self.lines.append(line)
        self.tokens.append(_END)
        self.lines.append(line)
        self.position = 0
        self.module = Module()
        self.scope = Scope()
        self.location: SourceLocation | None = None
        self.locations: dict[tuple[str, ...], SourceLocation] = {}

    def make_error(self, expected: str) -> PtxError:
        found = repr(self.next_token[:60]) if self.next_token else "the end of the text"
        return PtxError(f"PTX line {self.lines[self.position]}: expected {expected}, found {found}")

    @property
    def next_token(self) -> str:
        return self.tokens[self.position]

    def consume(self) -> str:
        if self.next_token == _END:
            raise self.make_error("a token")
        self.position += 1
        return self.tokens[self.position - 1]

    def accept(self, token: str) -> bool:
        is_match = self.tokens[self.position] == token
        self.position += is_match
        return is_match

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.make_error(repr(token))

    def parse_identifier(self) -> str:
        if not _NAME.match(self.next_token):
            raise self.make_error("a name")
        return self.consume()

    def parse_unsigned(self) -> int:
        match = _INTEGER.fullmatch(self.next_token)
        if not match:
            raise self.make_error("an integer")
        self.consume()
        return int(match[1], 8 if match[1].isdigit() and match[1][0] == "0" else 0)

    def parse_integer(self) -> int:
        return -self.parse_unsigned() if self.accept("-") else self.parse_unsigned()

    def parse_list[Item](self, parse_item: Callable[[], Item], end: str) -> list[Item]:
        """Parse comma-separated items, and consume the token `end`."""
        items: list[Item] = []
        while not self.accept(end):
            if items and not self.accept(","):
                raise self.make_error(f"',' or {end!r}")
            items.append(parse_item())
        return items

    def parse_module(self) -> Module:
        while self.next_token != _END:
            if self.next_token in _LINKAGE:
                self.consume()
            elif self.next_token in (".entry", ".func"):
                self.parse_function()
            elif self.next_token in (".shared", ".global", ".const"):
                self.parse_declarations()
            elif self.accept(".section"):  # debugging data
                while self.consume() != "}":
                    pass
            elif not self.accept_directive():
                raise self.make_error("a directive, a variable or a function")
        return self.module

    def accept_directive(self) -> bool:
        """Consume a directive that declares no symbol. Return whether the next token was one."""
        keyword, *arguments = self.next_token.replace(",", " ").split() or [""]
        if keyword == ".pragma":
            while self.next_token != ";":
                self.consume()
        elif keyword == ".target" and arguments:
            self.module.target = arguments[0]
        elif keyword == ".address_size" and arguments[:1] == ["32"]:
            raise self.make_error("64-bit addresses")
        elif file := _FILE.match(self.next_token):
            self.module.files[int(file[1])] = file[2]
        elif keyword == ".loc" and (positions := _LOCATION.findall(self.next_token)):
            caller = self.locations.get(positions[-1]) if len(positions) > 1 else None
            self.location = SourceLocation(file=int(positions[0][0]), line=int(positions[0][1]), caller=caller)
            self.locations[positions[0]] = self.location
        elif keyword not in (".version", ".address_size"):
            return False
        self.consume()
        return True

    def parse_declarations(self) -> None:
        declared_type = self.parse_variable_type()
        for variable in self.parse_list(lambda: self.parse_variable(*declared_type), ";"):
            if variable.space in ("shared", "global", "const"):
                self.module.variables.append(variable)

    def parse_variable_type(self) -> tuple[str, int, int]:
        """Return the state space, the item size in bytes and the alignment."""
        if self.next_token not in _SPACES:
            raise self.make_error("a state space")
        space = self.consume()[1:]
        item_bytes = 0
        alignment = 0
        while self.next_token.startswith("."):
            if self.accept(".align"):
                declared_alignment = self.parse_unsigned()
                if declared_alignment.bit_count() != 1 or declared_alignment > (1 << 16):
                    self.position -= 1
                    raise self.make_error("an alignment that is a small power of two")
                alignment = alignment if item_bytes else declared_alignment  # after the type, it applies to the pointee
            elif self.next_token[1:] in TYPE_BITS:
                item_bytes = -(-TYPE_BITS[self.consume()[1:]] // 8)
            elif item_bytes and self.next_token in (".ptr", *_SPACES):
                self.consume()
            else:
                break
        if not item_bytes:
            raise self.make_error("a scalar type")
        return space, item_bytes, alignment or item_bytes

    def parse_variable(self, space: str, item_bytes: int, alignment: int) -> Variable:
        variable = Variable(
            name=self.parse_identifier(), space=space, size_bytes=item_bytes, alignment=alignment, item_bytes=item_bytes
        )
        if space == "reg" and self.accept("<"):
            variable.count = self.parse_unsigned()
            self.expect(">")
        while self.accept("["):
            variable.size_bytes *= 0 if self.next_token == "]" else self.parse_unsigned()
            if variable.size_bytes > MAX_VARIABLE_BYTES:
                raise self.make_error(f"a variable of at most {MAX_VARIABLE_BYTES} bytes")
            self.expect("]")
        if self.accept("="):
            variable.initializer = (
                self.parse_list(self.parse_initializer, "}") if self.accept("{") else [self.parse_initializer()]
            )
            variable.size_bytes = variable.size_bytes or item_bytes * len(variable.initializer)
            if variable.size_bytes < item_bytes * len(variable.initializer):
                raise self.make_error(f"no more values than {variable.name} holds")
        self.scope.symbols[variable.name + ("" if variable.count is None else "<>")] = variable
        return variable

    def parse_initializer(self) -> Operand:
        if not self.accept("generic"):
            return self.parse_term()
        self.expect("(")
        name = Name(text=self.parse_identifier(), scope=self.scope)
        self.expect(")")
        return SymbolOffset(base=name, offset=self.parse_integer()) if self.accept("+") else name

    def parse_parameters(self) -> list[Variable]:
        return (
            self.parse_list(lambda: self.parse_variable(*self.parse_variable_type()), ")") if self.accept("(") else []
        )

    def parse_function(self) -> None:
        outer_scope = self.scope
        is_entry = self.consume() == ".entry"
        self.scope = Scope(outer_scope)
        self.location = None
        results = self.parse_parameters()
        function = Function(
            name=self.parse_identifier(),
            is_entry=is_entry,
            results=results,
            parameters=self.parse_parameters(),
            directives={},
        )
        while self.next_token.startswith("."):
            if not self.accept_directive():
                values: list[int] = []
                function.directives[self.consume()] = values
                while _INTEGER.fullmatch(self.next_token):
                    values.append(self.parse_unsigned())
                    self.accept(",")
        if self.accept(";"):
            outer_scope.symbols.setdefault(function.name, function)
        else:
            self.expect("{")
            outer_scope.symbols[function.name] = function
            function.body = []
            self.parse_block(function.body, 0)
            self.module.functions.append(function)
        self.scope = outer_scope

    def parse_block(self, body: list[Statement | Label], depth: int) -> None:
        if depth > MAX_NESTING_DEPTH:
            raise self.make_error(f"blocks nested at most {MAX_NESTING_DEPTH} deep")
        outer_scope = self.scope
        self.scope = Scope(outer_scope)
        while not self.accept("}"):
            if self.accept("{"):
                self.parse_block(body, depth + 1)
            elif self.next_token in _SPACES:
                self.parse_declarations()
            elif not (self.accept(";") or (self.next_token.startswith(".") and self.accept_directive())):
                body.append(self.parse_statement())
        self.scope = outer_scope

    def parse_statement(self) -> Statement | Label:
        line = self.lines[self.position]
        guard = None
        if self.accept("@"):
            guard = NegatedPredicate(self.parse_name()) if self.accept("!") else self.parse_name()
        if not _NAME.match(self.next_token):
            raise self.make_error("an instruction or a label")
        mnemonic = self.consume()
        if guard is None and self.accept(":"):
            if self.next_token in (".callprototype", ".calltargets"):
                reason = "the simulator does not implement indirect calls"
                raise UnsupportedInstructionError(f"PTX line {line}: {self.next_token} is not supported: {reason}")
            targets = self.parse_list(self.parse_name, ";") if self.accept(".branchtargets") else []
            label = Label(name=mnemonic, targets=targets)
            self.scope.symbols[mnemonic] = label
            return label
        while self.next_token.startswith("."):  # an opcode may have spaces before its modifiers
            mnemonic += self.consume()
        return Statement(
            opcode=mnemonic,
            operands=self.parse_list(self.parse_operand, ";"),
            guard=guard,
            line=line,
            location=self.location,
        )

    def parse_name(self) -> Name:
        return Name(text=self.parse_identifier(), scope=self.scope)

    def parse_operand(self) -> Operand:
        if self.accept("{"):
            return self.parse_list(self.parse_term, "}")
        if self.accept("("):
            return self.parse_list(self.parse_term, ")")
        if self.accept("!"):
            return NegatedPredicate(self.parse_name())
        if self.accept("["):
            term = self.parse_term()
            coordinates = []
            if self.accept(","):
                self.expect("{")
                coordinates = self.parse_list(self.parse_term, "}")
            self.expect("]")
            base, offset = term if isinstance(term, SymbolOffset) else (term, 0)
            return Address(base=base, offset=offset, coordinates=coordinates)
        term = self.parse_term()
        return DestinationPair(first=term, second=self.parse_term()) if self.accept("|") else term

    def parse_term(self) -> Operand:
        if _NAME.match(self.next_token):
            name = self.parse_name()
            return (
                SymbolOffset(base=name, offset=self.parse_integer())
                if self.accept("+") or self.next_token == "-"
                else name
            )
        is_negative = self.accept("-")
        if _HEX_FLOAT.fullmatch(self.next_token):
            digits = self.consume()[2:]
            return FloatLiteral(bits=int(digits, 16) ^ (is_negative << (4 * len(digits) - 1)), width=4 * len(digits))
        if _DECIMAL_FLOAT.fullmatch(self.next_token):
            value = math.copysign(float(self.consume()), -is_negative)
            return FloatLiteral(bits=int.from_bytes(struct.pack("<d", value), "little"), width=64)
        if not _INTEGER.fullmatch(self.next_token):
            raise self.make_error("an operand")
        value = -self.parse_unsigned() if is_negative else self.parse_unsigned()
        return value + self.parse_integer() if self.accept("+") else value
