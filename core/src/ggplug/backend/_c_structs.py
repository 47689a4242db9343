"""The structs of include/ggplug.h for ctypes, and those of each op, from its definition."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_double, c_float, c_void_p
from ctypes import c_int32 as i32
from ctypes import c_int64 as i64
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from dataclasses import fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

from ggplug.graph import Activation, KVCache, Op

VERSION = 1
MESSAGE_BYTES = 512


class Sized(ctypes.Structure):
    """Its first field is its size."""

    def __init__(self, *values: Any, **named: Any) -> None:
        super().__init__(ctypes.sizeof(self), *values, **named)


def _struct(name: str, /, **members: Any) -> Any:
    return type(name, (Sized,), {"_fields_": [("struct_size", u32), *members.items()]})


View = _struct(
    "view",
    **{"type": i32, "buffer": c_void_p, "offset": u64},
    **dict.fromkeys(("count", "rows", "width", "row_bytes"), i64),
    extent=i32,
)
Cache = _struct(
    "cache",
    **dict.fromkeys(("page_size", "heads", "key_size", "value_size"), i32),
    **dict.fromkeys(("keys", "values"), c_void_p),
)
Claim = _struct("claim", op=c_char_p, arguments=c_char_p, data=c_void_p)
Node = _struct(
    "node",
    **{"extent": i32, "name": c_char_p, "claim": c_void_p, "arguments": c_void_p},
    **{"output_count": i32, "outputs": c_void_p, "workspace": c_void_p},
)
Part = _struct(
    "part",
    **dict.fromkeys(("node_count", "input_count", "output_count"), i32),
    **dict.fromkeys(("nodes", "inputs", "outputs"), c_void_p),
    context=i64,
)
Step = _struct("step", live=c_void_p, inputs=c_void_p, outputs=c_void_p, seconds=POINTER(c_double))
DeviceInfo = _struct(
    "device_info",
    **{"kind": i32, "description": c_char * 128},
    **dict.fromkeys(("total_bytes", "free_bytes", "max_buffer_bytes"), u64),
    alignment=i32,
)
_P, _MESSAGE = c_void_p, c_char_p
REQUIRED: dict[str, Any] = {
    "describe": CFUNCTYPE(i32, i32, c_char_p, _P, _MESSAGE),
    "open": CFUNCTYPE(i32, i32, c_char_p, _P, _MESSAGE),
    "close": CFUNCTYPE(None, _P),
    "supports": CFUNCTYPE(i32, _P, _P, _MESSAGE),
    "new_buffer": CFUNCTYPE(i32, _P, u64, _P, _MESSAGE),
    "free_buffer": CFUNCTYPE(None, _P, _P),
    "write": CFUNCTYPE(i32, _P, _P, u64, _P, u64, _MESSAGE),
    "compile": CFUNCTYPE(i32, _P, _P, _P, _MESSAGE),
    "run": CFUNCTYPE(i32, _P, _P, _P, _MESSAGE),
    "release": CFUNCTYPE(None, _P, _P),
}
Table = _struct(
    "table",
    **{"version": u32, "claims": c_void_p, "claim_count": i32},
    **REQUIRED,
    workspace=CFUNCTYPE(u64, _P, _P),
)


class Member(NamedTuple):
    """An op's argument in its struct. A tuple is two: its items, and then their count."""

    name: str
    spelling: str
    ctype: Any


def members(op: type[Op]) -> Iterator[Member]:
    """In the definition's order, to whose end alone new arguments are added."""
    for field in fields(op):
        options = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
        kind = next(option for option in options if option is not NoneType)
        if get_origin(kind) is tuple:
            yield Member(field.name, "const ggplug_view *const *", c_void_p)
            yield Member(f"{field.name}_count", "int32_t ", i32)
        elif kind in (int, bool, Activation):
            yield Member(field.name, "int32_t ", i32)
        elif kind is float:
            yield Member(field.name, "float ", c_float)
        else:
            yield Member(field.name, f"const ggplug_{'cache' if kind is KVCache else 'view'} *", _P)


@cache
def arguments_struct(op: type[Op]) -> Callable[..., Sized]:
    made: Callable[..., Sized] = _struct(op.name, **{own.name: own.ctype for own in members(op)})
    return made
