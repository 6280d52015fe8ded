"""Later commands read a file as the model's run did."""

import pytest
from fp16gemm.models.inference import Predictor
from fp16gemm.models.origin import SETTINGS, Origin
from fp16gemm.models.pretrained import load_pretrained, save_pretrained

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
