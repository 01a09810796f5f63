"""The structure of a stretch of JSON text, found without parsing it."""

import numpy as np

_MARKS = b'"{}[],'
_IS_MARK = np.isin(np.arange(256), list(_MARKS))
_ALL_BUT_NESTING = bytes(set(range(256)).difference(b'"{}[]'))


def _without_escapes(block: bytes) -> bytes:
    return block.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in block else block


def _outside_strings(marks: np.ndarray) -> np.ndarray:
    return ~np.logical_xor.accumulate(marks == ord('"'))


def _depths(marks: np.ndarray, opening: bytes, closing: bytes) -> np.ndarray:
    steps = np.zeros(256, np.int8)
    steps[list(opening)], steps[list(closing)] = 1, -1
    return np.cumsum(steps[marks], dtype=np.int32)


def deepest(block: bytes) -> int:
    marks = np.frombuffer(_without_escapes(block).translate(None, _ALL_BUT_NESTING).replace(b'""', b""), np.uint8)
    return int(_depths(marks[_outside_strings(marks)], b"{[", b"}]").max(initial=0))


def between_objects(block: bytes) -> tuple[np.ndarray, int]:
    """The places of the brackets and commas that lie outside every object, and where the last whole object ends."""
    letters = np.frombuffer(_without_escapes(block), np.uint8)
    places = np.flatnonzero(_IS_MARK[letters])
    places = places[_outside_strings(letters[places]) & (letters[places] != ord('"'))]
    outer = places[_depths(letters[places], b"{", b"}") == 0]
    is_end = letters[outer] == ord("}")
    return outer[~is_end], int(outer[is_end].max(initial=-1)) + 1


def as_lines(block: bytes) -> bytes:
    """Part of an array as bare objects, each in its old place."""
    letters = np.frombuffer(block, np.uint8).copy()
    letters[between_objects(block)[0]] = ord(" ")
    return letters.tobytes()
