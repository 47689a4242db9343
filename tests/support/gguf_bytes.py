"""Builds GGUF files byte by byte, so that a test can make any field wrong."""

import struct

U16, U32, F32, BOOL, STRING, ARRAY = 2, 4, 6, 7, 8, 9


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def u32_key(name, value):
    return key(name, U32, struct.pack("<I", value))


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def tensor(name, shape, type_id=0, offset=0):
    """A tensor's entry. `shape` is in NumPy's order."""
    layout = f"<I{len(shape)}QIQ"
    return string(name) + struct.pack(layout, len(shape), *reversed(shape), type_id, offset)


def gguf_bytes(keys=(), tensors=(), data=b"", *, version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment if tensors else 0) + data
