"""Finds kernels and their parameters in PTX text. Every edit keeps each line's number."""

import re
from typing import NamedTuple

_COMMENT_OR_STRING = re.compile(r'//.*|/\*(?s:.*?)\*/|("[^"\n]*")')
_ENTRY = re.compile(r"(?:\.(?:visible|weak|extern)\s+)?\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?[^{;]*[{;]")
_BRACE = re.compile(r"[{}]")
_PARAMETER = re.compile(
    r"\.param\s*(?:\.align\s+(?P<alignment>\d+)\s*)?\.(?P<type_class>[busf])(?P<bits>\d+)"
    r"(?:\s*\.(?:align\s+\d+|\w+))*\s+(?P<name>[\w$%]+)\s*(?:\[\s*(?P<count>\d+)\s*\])?"
)
_STATEMENT_END = re.compile(r".*(;|:|\)\s*\{)|[{}]")


class Parameter(NamedTuple):
    name: str
    type_class: str  # "u", "s", "f", or "b" for untyped bits
    size_bytes: int
    alignment: int


def is_ptx(source: str) -> bool:
    return remove_comments(source).lstrip().startswith(".version")


def remove_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or _blank_text(match[0]), text)


def extract_kernel(ptx: str, name: str) -> str:
    """Remove the comments, and every kernel but `name`."""
    ptx = remove_comments(ptx)
    entries = list(_ENTRY.finditer(ptx))
    names = [entry[1] for entry in entries]
    if name not in names:
        raise ValueError(f"the PTX has no kernel named {name!r}; its kernels are: {', '.join(names) or 'none'}")
    for entry in reversed(entries):
        if entry[1] != name:
            end = _find_body_end(ptx, entry.end()) if entry[0].endswith("{") else entry.end()
            ptx = ptx[: entry.start()] + _blank_text(ptx[entry.start() : end]) + ptx[end:]
    return ptx


def list_parameters(ptx: str) -> list[Parameter]:
    """Return the parameters of the kernel in the result of `extract_kernel`."""
    declarations = next(_ENTRY.finditer(ptx))[2] or ""
    parameters = []
    for declaration in filter(None, map(str.strip, declarations.split(","))):
        match = _PARAMETER.fullmatch(declaration)
        if match is None:
            raise ValueError(f"cannot parse the kernel parameter {declaration!r}")
        item_bytes = int(match["bits"]) // 8
        parameters.append(
            Parameter(
                name=match["name"],
                type_class=match["type_class"],
                size_bytes=item_bytes * int(match["count"] or 1),
                alignment=int(match["alignment"] or item_bytes),
            )
        )
    return parameters


def add_line_info(ptx: str, file: str) -> str:
    """Attribute each statement to its own line of `file`, unless the PTX, which has no comments, names other files."""
    if re.search(r"^\s*\.file\s", ptx, re.MULTILINE):
        return ptx
    lines = ptx.split("\n")
    next_line_number = len(lines)
    for index in reversed(range(len(lines))):
        if text := lines[index].strip():
            if _STATEMENT_END.fullmatch(text):
                lines[index] += f" .loc 1 {next_line_number} 0"
            next_line_number = index + 1
    return "\n".join([*lines, f'.file 1 "{file}"', ""])


def _blank_text(text: str) -> str:
    return " " + "\n" * text.count("\n")


def _find_body_end(ptx: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(ptx, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise ValueError("a kernel in the PTX has no closing brace")
