import pytest

from schedsvc.text import decode_text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
WESTERN = ["ab", "n,cpu\ncafé,12000\n", '{"a":"€5 “q”"}', "a\x1b[2J", "# coding: koi8-r\né\r\n"]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("text", [*WESTERN, "# " + "训练任务" * 300 + "\na: 😀\n", ""], ids=len)
def test_unicode_in_any_form(text, encoding, caplog):
    assert decode_text(text.encode(encoding)) == text
    assert not caplog.records


@pytest.mark.parametrize("text", WESTERN, ids=len)
def test_windows_1252(text):
    assert decode_text(text.encode("cp1252")) == text
