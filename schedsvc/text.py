"""Turns the bytes of a user's file into text. The server and the clients share it."""

import json
import logging

# It takes an empty file for one that it could not decode, and would say so.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def decode_text(data: bytes) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or Windows-1252.

    It never fails: bytes that are not text come out as text that no parser accepts.
    """
    from bs4.dammit import UnicodeDammit  # Slow to import, and most commands read no file.

    # Statistical detectors misread short files: UTF-8 as Windows-1252, or UTF-16's byte order.
    return UnicodeDammit(data, [json.detect_encoding(data), "windows-1252"]).unicode_markup or ""
