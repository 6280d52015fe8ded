import errno
import gzip
import os
import random
import shutil

import pytest
from fp16gemm.models.data.corpus import Corpus
from fp16gemm.models.data.token_cache import learn_tokenizer
from fp16gemm.models.errors import InputError


def documents(*paths):
    result, held = [], ""
    for piece in Corpus([str(path) for path in paths], "text", None).pieces():
        held += piece.text
        if piece.ends_document:
            result.append(" ".join(held.split()))
            held = ""
    assert not held
    return result


def test_a_folder_is_read_in_order_and_says_what_it_leaves_out(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.txt").write_text("one\ntwo\n \n\nthree")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "four\\n\\nfive"}\n'))
    (tmp_path / "sub" / "c.csv").write_text("id,text\n1,six\n")
    (tmp_path / "photo.png").write_bytes(b"\x89PNG")
    (tmp_path / ".hidden.txt").write_text("unseen")
    assert documents(tmp_path) == ["one two", "three", "four five", "six"]
    assert "left out 1 file(s) of other types, such as photo.png" in caplog.text


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_a_long_document_comes_in_small_pieces_of_whole_words(tmp_path, separator):
    words = [f"word{i}" for i in range(30_000)]
    (tmp_path / "a.txt").write_text(separator.join(words))
    pieces = list(Corpus([str(tmp_path / "a.txt")], "text", None).pieces())
    assert [word for piece in pieces for word in piece.text.split()] == words
    assert max(len(piece.text) for piece in pieces) <= 2**14
    assert [piece.ends_document for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_missing_and_empty_inputs_are_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt: no such file"):
        documents(tmp_path / "absent.txt")
    with pytest.raises(InputError, match="holds no text files"):
        documents(tmp_path)
    (tmp_path / "blank.txt").write_text(" \n\n")
    with pytest.raises(InputError, match=r"blank\.txt is empty"):
        documents(tmp_path / "blank.txt")


def test_the_built_in_text_is_a_megabyte_of_english():
    text = " ".join(documents())
    assert len(text) > 900_000
    assert text.count(" the ") > 5000


@pytest.mark.parametrize("target", ["v2", ".", "..", "v2/a.txt"])
def test_links_bring_in_no_file_twice(tmp_path, target):
    corpus = tmp_path / "corpus"
    (corpus / "v2").mkdir(parents=True)
    (corpus / "v2" / "a.txt").write_text("one")
    (tmp_path / "beside.txt").write_text("not of the corpus")
    (corpus / "latest").symlink_to(target)
    (corpus / "other").symlink_to(target)
    assert documents(corpus) == ["one"]


def test_a_link_to_text_elsewhere_is_followed(tmp_path):
    for folder in ("corpus", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere" / "a.txt").write_text("one")
    (tmp_path / "corpus" / "more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "corpus" / "gone.txt").symlink_to("absent")
    assert documents(tmp_path / "corpus") == ["one"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dataset_info.json", b'{\n  "citation": "",\n  "features": {}\n}\n'),
        ("state.json", b'{"_split": null}'),
        ("checksums.csv", b"file,md5\na.txt,0\n"),
        ("tool", b"\x7fELF" + bytes(100)),
        ("weights", random.Random(0).randbytes(2000)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_text_is_left_out_of_a_folder_but_not_if_named(tmp_path, caplog, name, content):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / name).write_bytes(content)
    assert documents(tmp_path) == ["one"]
    assert "left out 1 file(s)" in caplog.text and name in caplog.text
    with pytest.raises(InputError, match=name):
        documents(tmp_path / "a.txt", tmp_path / name)


def test_a_broken_part_of_the_text_is_not_left_out(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.json").write_text('{"text": "two"}\n{"text": \n')
    with pytest.raises(InputError, match=r"b\.json, line 2"):
        documents(tmp_path)


def test_a_read_only_cache_serves_what_it_has_and_names_the_flag_for_the_rest(
    tmp_path, monkeypatch
):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"{name} few words")
    cached, new = (Corpus([str(tmp_path / f"{name}.txt")], "text") for name in "ab")
    tokens = learn_tokenizer(cached, 32, tmp_path / "cache").tokens

    def refuse(path, *_, **__):  # permissions would not stop a test that runs as root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setattr("filelock.FileLock", refuse)
    assert learn_tokenizer(cached, 32, tmp_path / "cache").tokens == tokens
    with pytest.raises(InputError, match=r"Read-only file system\); set --cache-dir"):
        learn_tokenizer(new, 32, tmp_path / "cache")


@pytest.mark.parametrize("out", ["runs/first", pytest.param(".", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_what_a_run_writes_beside_the_text_is_not_text(tmp_path, workshop, caplog, out):
    shutil.copy(workshop.folder / "text.txt", tmp_path)
    before = Corpus([str(tmp_path)], "text").identity()
    workshop.train(tmp_path / out, "--text", tmp_path, "--cache-dir", tmp_path / "cache")
    (tmp_path / "cache" / "compiled").mkdir()
    (tmp_path / "cache" / "compiled" / "jit_step-atime").write_text("12345678")
    caplog.clear()
    assert Corpus([str(tmp_path)], "text").identity() == before
    assert not caplog.text
