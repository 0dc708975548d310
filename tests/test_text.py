import pytest

from xcompat.text import decode

SETTINGS = "[routes]\r\nconv2d = native\r\n"


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("größe", "cp1252"),
        ("é", "cp1252"),
        ("设置", "gbk"),
        ("卷积用原生的路径", "gbk"),
        ("表示のソフト", "cp932"),
    ],
)
@pytest.mark.parametrize("padding", ["", " "])
def test_a_comment_in_a_legacy_code_page_leaves_the_rest_whole(comment, encoding, padding):
    assert decode(f"# {comment}{padding}\r\n{SETTINGS}".encode(encoding)).endswith(f"\r\n{SETTINGS}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text", [SETTINGS, "set VENV_DIR=D:\\绘图\\venv\r\n", "custom_nodes_dir: /home/josé\n"]
)
def test_unicode_comes_back_as_it_was(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_an_empty_file_is_empty_text():
    assert decode(b"") == ""
