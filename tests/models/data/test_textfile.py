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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("plain_rows", [0, 3, 3000])
@pytest.mark.parametrize("words", ["café", "naïve", "£5", "it’s 25°", "Müller", "São Paulo", "€20"])
def test_one_accent_is_enough(tmp_path, words, plain_rows, encoding):
    text = "text,label\n" + "where is my card,lost\n" * plain_rows + f"{words},other\n"
    assert read(tmp_path, text.encode(encoding)) == text


def test_utf_8_may_start_after_the_sample(tmp_path):
    text = "plain words\n" * 10**5 + TEXT
    assert read(tmp_path, text.encode()) == text


def test_separate_accents_are_composed(tmp_path):
    assert read(tmp_path, "Cafe\u0301".encode()) == "Caf\xe9"


def test_reading_as_windows_1252_is_announced(tmp_path, caplog):
    read(tmp_path, TEXT.encode("cp1252"))
    assert "windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("words", ["привет\nмир\nкошка\nсобака\nдом\n", "สวัสดี\nแมว\nบ้าน\n"])
def test_a_word_list_in_utf_16_without_a_mark(tmp_path, words, encoding):
    assert read(tmp_path, words.encode(encoding)) == words


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир. Сегодня хорошая погода.\n", "cp1251"),
        ("Σήμερα ο καιρός είναι καλός.\n", "cp1253"),
        ("你好，世界。今天天气很好。\n", "gbk"),
        ("こんにちは、今日はいい天気ですね。\n", "shift_jis"),
    ],
)
def test_the_code_pages_of_other_scripts_do_not_pass_for_western(tmp_path, caplog, text, encoding):
    text = "first\n" + text * 21
    assert read(tmp_path, text.encode(encoding)) == text
    assert "--encoding" in caplog.text
    assert read(tmp_path, text.encode(encoding), encoding) == text


def test_a_code_page_that_passes_for_western_is_never_read_in_silence(tmp_path, caplog):
    text = "Dnes je krásné počasí a jdeme na procházku do lesa.\n"
    read(tmp_path, text.encode("cp1250"))
    assert "--encoding" in caplog.text
    assert read(tmp_path, text.encode("cp1250"), "cp1250") == text


def test_a_byte_order_mark_beats_the_named_encoding(tmp_path):
    assert read(tmp_path, TEXT.encode("utf-16"), "cp1251") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_the_sample_may_end_inside_a_character(tmp_path, monkeypatch, encoding):
    text = "Привет 😀 wide world, 你好 🌍\n" * 40
    for size in range(400, 440, 4):
        monkeypatch.setattr(textfile, "_SAMPLE_BYTES", size)
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        (b"plain words\n" * 10**5 + b"caf\xe9\n", None, "line 100001: not UTF-8.*--encoding"),
        (b"PK\x03\x04rest", None, "application/zip"),
        (b"\x7fELF" + bytes(100), None, "binary"),
        (gzip.compress(b"word " * 5000)[:-20], None, "damaged gzip"),
        ("one\ncut short".encode("utf-16")[:-1], "utf-16", "line 2: not UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_refused_by_cause(tmp_path, content, encoding, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content, encoding)


def test_line_length_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "MAX_LINE_CHARACTERS", 10)
    assert read(tmp_path, b"0123456789\n") == "0123456789\n"
    with pytest.raises(InputError, match="line 2: longer than the limit of 10"):
        read(tmp_path, b"ok\n0123456789x\n")
