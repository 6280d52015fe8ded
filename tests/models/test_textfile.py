import gzip

import pytest
from fp16gemm.models.data import textfile
from fp16gemm.models.data.textfile import TextFile
from fp16gemm.models.errors import InputError

TEXT = "Café crème, “naïve” façade\nsecond line\n"


def read(tmp_path, content, encoding=None):
    path = tmp_path / "sample.txt"
    path.write_bytes(content)
    return "".join(TextFile(path, encoding).lines())


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_way_to_save_a_text_reads_alike(tmp_path, encoding, line_end, zipped):
    content = TEXT.replace("\n", line_end).encode(encoding)
    assert read(tmp_path, gzip.compress(content) if zipped else content) == TEXT


def test_separate_accents_are_composed(tmp_path):
    assert read(tmp_path, "Cafe\u0301".encode()) == "Caf\xe9"


def test_reading_as_windows_1252_is_announced(tmp_path, caplog):
    read(tmp_path, TEXT.encode("cp1252"))
    assert "Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир", "cp1251"),
        ("你好世界", "gbk"),
        ("こんにちは", "shift_jis"),
        ("łąka", "cp1250"),
    ],
)
def test_other_code_pages_need_their_name(tmp_path, text, encoding):
    content = f"first\n{text}".encode(encoding)
    with pytest.raises(InputError, match=r"line 2: not UTF-8.*--encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding) == f"first\n{text}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("café\n".encode() + "café\n".encode("cp1252"), "line 2: not UTF-8"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"\x7fELF" + bytes(100), "binary"),
        (gzip.compress(b"word " * 5000)[:-20], "damaged gzip"),
        ("cut short".encode("utf-16")[:-1], "not valid utf-16"),
    ],
)
def test_unreadable_files_are_refused_by_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_line_length_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "MAX_LINE_CHARACTERS", 10)
    assert read(tmp_path, b"0123456789\n") == "0123456789\n"
    with pytest.raises(InputError, match="line 2: longer than the limit of 10"):
        read(tmp_path, b"ok\n0123456789x\n")
