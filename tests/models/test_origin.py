"""Later commands read a file as the model's run did."""

import numpy as np
import pytest
from fp16gemm.models.inference import Predictor
from fp16gemm.models.origin import SETTINGS, Origin
from fp16gemm.models.pretrained import load_pretrained, save_pretrained
from fp16gemm.models.training.experiment import Experiment
from fp16gemm.models.training.settings import load_settings

from fp16gemm import Policy
from tests.models.recorded import RECORDED, changed


@pytest.fixture
def exported(tmp_path):
    def make(task, labels=(), file_type=".csv", **settings):
        origin = {"task": task, "seq_len": 16, "file_type": file_type, "settings": settings}
        folder = changed(RECORDED / "models" / "bert" / "mlm", tmp_path / "base")
        save_pretrained(tmp_path / "head", load_pretrained(folder, task=task, labels=labels))
        return changed(tmp_path / "head", tmp_path / "model", fp16gemm=origin)

    return make


def test_extensions_that_name_no_format_are_alike(tmp_path):
    (data := tmp_path / "eng.testb").write_text("a NN O\n")
    settings = {"columns": ["text", "pos", "ner"], "label_column": ["pos"]}
    origin = Origin("tag", file_type=".train", settings=settings)
    assert origin.settings_for({"data": str(data)}, SETTINGS, {}) == settings


def test_predict_knows_a_header_by_the_runs_label_column(exported, tmp_path):
    (data := tmp_path / "a.conll").write_text("Word Chunk\na B-X\n")
    model = load_pretrained(exported("tag", ["O", "B-X"], ".conll", label_column=["Chunk"]))
    assert Predictor(*model, given={"data": str(data)}).options.label_column == "Chunk"


def test_a_masked_lm_embeds_the_file_that_it_was_trained_on(exported, tmp_path):
    (data := tmp_path / "a.csv").write_text("a b,1\n")
    model = load_pretrained(exported("mlm", columns=["text", "id"]))
    options = Predictor(*model, given={"data": str(data)}).options
    assert options.read_options.header == ("text", "id")


def further(workshop, model, **flags):
    flags |= {"init_from": model, "cache_dir": workshop.folder / "cache"}
    return Experiment(load_settings({k: str(x) for k, x in flags.items()}), Policy("fp32"), None)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("0 2 -1", ("yes", "maybe", "no")),
        ("no yes maybe", ("yes", "maybe", "no")),
        ("news sport", ("news", "sport")),
        ("0 1 2 3", ("0", "1", "2", "3")),
    ],
)
def test_further_training_keeps_the_names_for_the_same_labels(
    workshop, exported, tmp_path, labels, expected
):
    (data := tmp_path / "a.csv").write_text("".join(f"{x},a\n" for x in labels.split() * 2))
    names = ["yes", "maybe", "no"]
    settings = {"columns": ["label", "text"], "label_names": names, "ignore_label": ["-1"]}
    model = exported("classify", names, **settings)
    assert further(workshop, model, task="classify", data=data).labels == expected


def test_another_task_keeps_the_rows_that_the_run_ignored(workshop, exported, tmp_path):
    (data := tmp_path / "a.csv").write_text("text,label\na,-1\na,0\na,1\n")
    model = exported("classify", ["0", "1"], ignore_label=["-1"])
    assert further(workshop, model, task="classify", data=data).labels == ("0", "1")
    assert further(workshop, model, task="regress", data=data).settings.ignore_label == ()


def test_a_masked_lm_trains_on_with_its_column_and_length(workshop, exported, tmp_path):
    (text := tmp_path / "a.csv").write_text("body\n" + "the a in and\n" * 40)
    settings = further(workshop, exported("mlm", text_column="body"), text=text).settings
    assert (settings.text_column, settings.seq_len) == ("body", 16)


def test_pairs_without_scores_have_no_label_to_ignore(workshop, exported, tmp_path):
    (data := tmp_path / "a.csv").write_text("text,match\na,the\nin,and\n")
    model = exported("embed", pair_column="match", ignore_label=["-1"])
    assert further(workshop, model, task="embed", data=data).settings.ignore_label == ()


def test_label_names_name_the_two_classes_of_one_output(exported):
    given = {"task": "classify", "label_names": ("off", "on")}
    predictor = Predictor(*load_pretrained(exported("regress")), given=given)
    answers = predictor.task.predictions(np.array([[-1.0], [1.0]]), predictor.labels)
    assert [answer["label"] for answer in answers] == ["off", "on"]
