import pytest

import flash_data as fd
from flash_data.codecs.xml import LINE, parse_xml


def document(name, declared):
    declaration = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
    return f'{declaration}\n<a>\n<b label="{name}" line="x">{name}</b></a>'


@pytest.mark.parametrize(
    ("name", "declared", "saved"),
    [
        *(
            ("猫", declared, saved)
            for declared in (None, "utf-8", "UTF8", "utf-16")
            for saved in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")
        ),
        ("猫", "GBK", "gbk"),
        ("猫", "Shift_JIS", "shift_jis"),
        ("猫", "GBK", "utf-8-sig"),
        ("кот", "windows-1251", "cp1251"),
        ("café", "ISO-8859-1", "latin-1"),
    ],
)
def test_encodings(name, declared, saved):
    (element,) = parse_xml(document(name, declared).encode(saved))
    assert element.text == name and element.attrib == {"label": name, "line": "x", LINE: "3"}


@pytest.mark.parametrize(
    ("name", "declared", "saved"),
    [
        ("交通灯", None, "gbk"),
        ("café", "utf-8", "cp1252"),
        ("кот", None, "cp1251"),
        ("a", None, "utf-32"),
        ("猫", "ANSI", "gbk"),
        ("猫", "ascii", "gbk"),
    ],
)
def test_an_encoding_that_is_not_known_is_named(name, declared, saved):
    with pytest.raises(fd.DataError, match=r"declares.*save the file as UTF-8"):
        parse_xml(document(name, declared).encode(saved))
    assert parse_xml(document(name, "utf-8").encode())[0].text == name


def test_blank_lines_before_the_declaration_count():
    with pytest.raises(fd.DataError, match="line 5 is not valid XML: mismatched tag"):
        parse_xml(b"\r\n\r\n" + document("</c>", "utf-8").replace('label="</c>"', "").encode())
