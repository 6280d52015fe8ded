"""Training, `evaluate` and `predict` find the same sentences in a file, however it holds them."""

import itertools
import json

import pytest
from fp16gemm.models.data.table import ReadOptions
from fp16gemm.models.data.tagged import open_tagged
from fp16gemm.models.data.texts import read_texts
from fp16gemm.models.data.words import JoinedWords, find_words
from fp16gemm.models.errors import InputError

WORDS = [("Ann", "#", "NA", "#tbt"), ("Rome", ",")]
TAGS = [("B-PER", "O", "O", "O"), ("B-LOC", "O")]
SENTENCES = list(zip(WORDS, TAGS, strict=True))


def conll(form, before=""):
    sentences = ("".join(map(form.format, *own, itertools.count(1))) for own in SENTENCES)
    return "\n".join(before + sentence for sentence in sentences)


def word_a_row(header, first, later=None):
    return header + "".join(
        (later if index and later else first).format(number, word, tag)
        for number, sentence in enumerate(SENTENCES)
        for index, (word, tag) in enumerate(zip(*sentence, strict=True))
    )


def save(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    return tmp_path / name


def predicted(path, column="text", tags=("O", "B-PER")):
    return [row.values[0] for row in read_texts(path, ReadOptions(), [column], "label", tags)]


FILES = {
    "a.conll": conll("{} {}\n"),
    "a.txt": "-DOCSTART- -X- O\n\n" + conll("{} NN {}\n"),
    "no_extension": conll("{} _ _ {}\n", "# id 12\tdomain=en\n"),
    "comments.tsv": conll("{}\t{}\n", "# comment\n#no space\n# text = a b\n#\n"),
    "comments.conll": conll("{}\t{}\n", "# newdoc\n# sent_id\t7\n"),
    "comments.txt": conll("{} {}\n", "# id = 7\n# a longer note\n"),
    "numbered.txt": conll("{2}\t{0}\t{1}\n"),
    "conllu.txt": conll("{2}\t{0}\t_\t{1}" + "\t_" * 6 + "\n", "# text = a\n"),
    "tags_first.txt": conll("{1}\t{0}\n"),
    "header.tsv": "Token\tNER\tPOS\n" + conll("{}\t{}\tNN\n"),
    "header.txt": "text\tlabel\n" + conll("{}\t{}\n"),
    "kaggle.csv": word_a_row("Sentence #,Text,Label\n", 'Sentence: {},"{}",{}\n', ',"{1}",{2}\n'),
    "ids.tsv": word_a_row("sentence_id\ttext\tlabel\n", "{}\t{}\t{}\n"),
    "ids.txt": word_a_row("doc_id;sent;text;label\n", "0;{};{};{}\n"),
    "ids.jsonl": word_a_row("", '{{"sentence": {}, "text": "{}", "label": "{}"}}\n'),
    "lists.tsv": "text\tlabel\n"
    + "".join(f"{list(words)}\t{list(tags)}\n".replace(" ", "") for words, tags in SENTENCES),
    "lists.txt": "\n".join(json.dumps({"text": x, "label": tags}) for x, tags in SENTENCES),
}


@pytest.mark.parametrize("name", FILES)
def test_every_command_sees_the_same_sentences(tmp_path, name):
    path = save(tmp_path, name, FILES[name])
    rows = open_tagged(path, ReadOptions(), ["text", "label"]).rows()
    assert [row.values for row in rows] == SENTENCES
    assert [tuple(word[0] for word in find_words(text)) for text in predicted(path)] == WORDS


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.tsv"])
def test_words_without_tags_are_enough_to_predict(tmp_path, name):
    path = save(tmp_path, name, conll("{}\n", "# a comment\n"))
    assert [text.words for text in predicted(path)] == WORDS
    with pytest.raises(InputError, match=r"1 column\(s\) where 2 are expected"):
        list(open_tagged(path, ReadOptions(), ["text", "label"]).rows())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label\nAnn,B-PER\n\nRome,B-LOC\n", "nothing says where a sentence ends"),
        ("sentence_id,text,label\n,Ann,B-PER\n,Rome,B-LOC\n", "nothing says where"),
        (
            "sentence_id,text,label\n1,Ann,B-PER\n1,Lee,\n",
            "line 3: a row needs one word and its tag",
        ),
    ],
)
def test_a_word_a_row_needs_its_sentence_and_its_tag(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        list(open_tagged(save(tmp_path, "a.csv", content), ReadOptions(), ["text", "label"]).rows())


def test_a_sentence_with_an_id_is_no_word(tmp_path):
    path = save(tmp_path, "a.csv", "sentence_id,text,label\n1,Ann Lee,B I\n1,in Rome,O B\n")
    assert len(list(open_tagged(path, ReadOptions(), ["text", "label"]).rows())) == 2
    assert predicted(path) == ["Ann Lee", "in Rome"]


@pytest.mark.parametrize("tags", [None, ("O", "B-PER")])
@pytest.mark.parametrize(
    "content",
    [
        "Call, text, or email us\nWe came, we saw, we left\nRed, white, and blue\n",
        "Write; text; ring\nOne; two; three\n",
        "New York\nLos Angeles\n",
        "Paris\nRome\n",
    ],
)
def test_each_line_of_plain_text_is_a_text(tmp_path, content, tags):
    assert predicted(save(tmp_path, "a.txt", content), tags=tags) == content.splitlines()


@pytest.mark.parametrize(
    "content",
    [
        "text\na b\n",
        "key,text\n1,a b\n",
        "id, text\n1,a b\n",
        "Survey\n\ntext\tlabel\na b\t1\n",
        '{"text": "a b"}\n',
    ],
)
def test_a_txt_file_with_a_header_is_a_table(tmp_path, content):
    assert predicted(save(tmp_path, "a.txt", content), tags=None) == ["a b"]


def test_a_lists_words_keep_their_places():
    words = find_words(JoinedWords(["mira", "\n", "saw", "quito", "New York"]))
    assert [word.span() for word in words] == [(0, 4), (7, 10), (11, 16), (17, 25)]


def test_a_taggers_text_has_the_line_ends_that_other_readers_find_in_it(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'text\r\n"Ann\r\nLee"\r\nin Rome\r\n')
    assert predicted(tmp_path / "a.csv") == ["Ann\r\nLee", "in Rome"]


def test_numbered_words_with_several_columns_after_them_need_names(tmp_path):
    path = save(tmp_path, "a.iob2", conll("{2}\t{0}\t{1}\t-\n"))
    with pytest.raises(InputError, match=r"--columns id,text,label,$"):
        open_tagged(path, ReadOptions(), ["text", "label"])
    rows = open_tagged(
        path, ReadOptions(header=("id", "text", "label", "")), ["text", "label"]
    ).rows()
    assert [row.values for row in rows] == SENTENCES


def test_a_column_that_a_conll_file_does_not_name_is_not_passed_over(tmp_path, caplog):
    path = save(tmp_path, "a.conll", conll("{} NN {}\n"))
    open_tagged(path, ReadOptions(), ["text", "label"])
    assert not caplog.text
    open_tagged(path, ReadOptions(), ["text", "pos"])
    assert "names no column 'pos', so column 3 is read" in caplog.text


@pytest.mark.parametrize(
    ("columns", "tags", "content", "expected"),
    [
        ("label text", None, "Good, I liked it\nBad, very\n", ["Good, I liked it", "Bad, very"]),
        ("label text", None, "1,Good\n0,Bad\n", ["Good", "Bad"]),
        ("label text", None, "1\tGood, very\n", ["Good, very"]),
        ("text label pos", ["O"], "a b c\nd e f\n", ["a b c", "d e f"]),
        ("text label pos", ["O"], "a O NN\nb O NN\n\nc O NN\n", ["a b", "c"]),
    ],
)
def test_a_runs_columns_do_not_split_plain_lines(tmp_path, columns, tags, content, expected):
    path, options = save(tmp_path, "a.txt", content), ReadOptions(header=tuple(columns.split()))
    rows = read_texts(path, options, ["text"], "label", tags)
    assert [row.values[0] for row in rows] == expected
