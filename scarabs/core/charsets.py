"""Which encoding some bytes are in."""

import chardet


def encoding_of(raw: bytes) -> str | None:
    """The name of Python's codec, or `None` if the bytes are no text."""
    found = chardet.detect(
        raw,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
        no_match_encoding=None,
    )
    return found["encoding"]
