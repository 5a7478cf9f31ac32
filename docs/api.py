"""Write api.md from the docstrings: `python docs/api.py`."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorcore as tc

PAGE = Path(__file__).with_suffix(".md")
HEADER = """# API

Generated from the docstrings by `python docs/api.py`. Everything is reached through `import tensorcore as tc`.

- [Arrays](arrays.md) of any library work, through DLPack or the CUDA array interface. Device arrays are not copied.
- NumPy, CuPy, PyTorch and Numba operands give a result of the same array type. Other device arrays give a Numba
  device array, and other host arrays a NumPy array.
- A call on device arrays runs on the caller's current stream and never waits for the host. It
  can be captured in a CUDA graph, which keeps alive the memory that it uses.
- A result is a newly allocated array. The same call on the same GPU gives the same bits.
- Images are (N, C, H, W) with any strides. Channels-last memory is the fast path, and results keep it.
- With no GPU, a call outside `tc.simulate()` raises `tc.NoGpuError`.
"""


def format_signature(value: Callable[..., object]) -> str:
    """Return the parameter list of `value`, without annotations or implicit parameters."""
    function = getattr(value, "py_func", value)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "context")
    ]
    text = str(inspect.Signature(parameters))
    return re.sub(r"<class '(.*?)'>", r"\1", text).replace(repr(tc.ptx.WORD), "WORD")


def format_entries(name: str, value: object) -> Iterator[str]:
    if not callable(value) or not value.__module__.startswith("tensorcore") or not value.__doc__:
        return
    is_error = isinstance(value, type) and issubclass(value, Exception)
    yield f"### `{name}{'' if is_error else format_signature(value)}`\n\n{inspect.cleandoc(value.__doc__)}\n"
    for member_name, member in vars(value).items() if isinstance(value, type) else ():
        is_method_or_property = inspect.isfunction(member) or isinstance(member, property)
        if is_method_or_property and member.__doc__ and (member_name == "__call__" or member_name[0] != "_"):
            signature = format_signature(member) if callable(member) else ""
            summary = " ".join(inspect.cleandoc(member.__doc__).split())
            yield f"- `{'' if member_name == '__call__' else '.' + member_name}{signature}`: {summary}\n"


def make_page() -> str:
    modules = {f"tc.{name}": getattr(tc, name) for name in dir(tc) if inspect.ismodule(getattr(tc, name))}
    parts = [HEADER]
    for prefix, module in ({"tc": tc} | modules).items():
        parts.append(f"## `{prefix}`\n\n{inspect.getdoc(module)}\n")
        for name in getattr(module, "__all__", None) or [name for name in dir(module) if name[0] != "_"]:
            parts += format_entries(f"{prefix}.{name}", getattr(module, name))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(make_page())
