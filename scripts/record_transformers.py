"""Records what transformers makes of tiny tokenizers and models, for the tests to compare with.

    python scripts/record_transformers.py tests/data/transformers.tar.xz

Needs torch, sentencepiece and transformers 5, and uses nothing of fp16gemm. Nothing is downloaded:
the texts are drawn from Unicode, the tokenizers are trained on them, and the weights are random.
What the archive already holds is kept, since a tokenizer's training does not repeat.
"""

import io
import json
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
# Latin with and without accents, Greek, Cyrillic, Hebrew, Arabic, Devanagari, Thai, kana, Chinese,
# Hangul, full-width forms, emoji, combining marks, digits and punctuation, by their first letter.
SCRIPTS = "aAàÀαΑаАאاकिกあア一가ａ😀\u03010!‐"
SPACES = [*" " * 12, "", "", "  ", "\t", "\n", "\r\n", "\xa0", "\u3000", "\u200b", "\0", "\ufffd"]
WORDS = ["teapot", "Teapot", "teapots", "<url>", "don't", "İstanbul", "ΟΔΟΣ", "ß", "ﬁ", "x" * 101]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def mixed_texts(count: int, seed: int) -> list[str]:
    draw = random.Random(seed)

    def word() -> str:
        if draw.random() < 0.1:
            return draw.choice(WORDS)
        first = ord(draw.choice(SCRIPTS))
        return "".join(chr(first + draw.randrange(5)) for _ in range(draw.randint(1, 4)))

    return [
        "".join(draw.choice(SPACES) + word() for _ in range(draw.randint(1, 8)))
        + draw.choice(SPACES)
        for _ in range(count)
    ]


def trained(kind: str, special: list[str]) -> tokenizers.Tokenizer:
    """A small tokenizer of this kind, which marks texts as BERT's does."""
    options = {"vocab_size": 400, "special_tokens": special, "show_progress": False}
    if kind == "wordpiece":
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    elif kind == "bpe":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    else:
        tokenizer = tokenizers.Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(
            unk_token=special[1 if special is BERT_TOKENS else 3], **options
        )
    texts = [text.lower().replace("teapot", "tea pot") for text in mixed_texts(300, seed=0)]
    tokenizer.train_from_iterator(texts + mixed_texts(30, seed=1), trainer)
    start, end = special[2:4] if special is BERT_TOKENS else (special[0], special[2])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A {end}",
        pair=f"{start} $A {end} $B:1 {end}:1",
        special_tokens=[(token, special.index(token)) for token in (start, end)],
    )
    return tokenizer


def sentencepiece_model() -> bytes:
    """An `spm.model` with DeBERTa's special tokens, and a short table of characters to replace."""
    rules = {"\t": " ", "\n": " ", "\r": " ", "\xa0": " ", "\ufb01": "fi", "ａ": "a"}
    with tempfile.NamedTemporaryFile("w") as table:
        for old, new in rules.items():
            print(f"{ord(old):X}", " ".join(f"{ord(x):X}" for x in new), sep="\t", file=table)
        table.flush()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.replace("\0", "") for text in mixed_texts(300, seed=0)),
            model_writer=(model := io.BytesIO()),
            vocab_size=300,
            normalization_rule_tsv=table.name,
            **{"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "pad_piece": "[PAD]"},
            **{"bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
            minloglevel=2,
        )
    return model.getvalue().replace(table.name.encode(), b"r" * len(table.name))


def tokenizer_layouts() -> dict[str, tuple[str, dict[str, object]]]:
    """For each way of saving a tokenizer, the model's type and the files."""
    wordpiece, bpe, modern, unigram, bert_unigram = (
        json.loads(trained(kind, special).to_str())
        for kind, special in [
            ("wordpiece", BERT_TOKENS),
            ("bpe", ROBERTA_TOKENS),
            ("bpe", BERT_TOKENS),
            ("unigram", ROBERTA_TOKENS),
            ("unigram", BERT_TOKENS),
        ]
    )
    vocabulary = sorted(wordpiece["model"]["vocab"], key=wordpiece["model"]["vocab"].get)
    size, lines = len(vocabulary), "\n".join(vocabulary) + "\n"
    merges = "\n".join(["#version: 0.2", *map(" ".join, bpe["model"]["merges"])]) + "\n"
    roles = ["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"]
    generic = {"tokenizer_class": "PreTrainedTokenizerFast"}
    named = generic | dict(zip(roles, BERT_TOKENS, strict=True))
    listed = {
        str(size): {"content": "Teapot", "single_word": True, "normalized": False},
        str(size + 1): {"content": "<url>", "special": True, "lstrip": True, "normalized": False},
    }
    # CamemBERT's vocabulary starts with tokens that it never uses, and has <unk> twice.
    unused = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>", "<s>", "</s>"]
    pieces = [*([token, 0.0] for token in unused), *unigram["model"]["vocab"][4:]]
    camembert = unigram | {"added_tokens": [], "model": unigram["model"] | {"vocab": pieces}}
    mpnet_lines = "\n".join([*ROBERTA_TOKENS, "[UNK]", *vocabulary[5:]]) + "\n"
    config, whole = "tokenizer_config.json", "tokenizer.json"
    return {
        "vocab_txt": ("bert", {"vocab.txt": lines}),
        "vocab_txt_crlf_cased": (
            "distilbert",
            {"vocab.txt": lines.replace("\n", "\r\n"), config: {"do_lower_case": False}},
        ),
        "added_tokens_json": (
            "bert",
            {
                "vocab.txt": lines,
                "added_tokens.json": {"teapot": size, "<url>": size + 1},
                config: {"additional_special_tokens": ["<url>"]},
            },
        ),
        "added_tokens_decoder": (
            "bert",
            {whole: wordpiece, config: {"added_tokens_decoder": listed}},
        ),
        "renamed_special_tokens": (
            "bert",
            {
                "vocab.txt": lines.replace("[CLS]", "<s>").replace("[UNK]", "<unk>"),
                "special_tokens_map.json": {"cls_token": "<s>", "unk_token": {"content": "<unk>"}},
            },
        ),
        "class_overrules_file": ("bert", {whole: wordpiece}),
        "accents_and_chinese": (
            "bert",
            {whole: wordpiece, config: {"strip_accents": False, "tokenize_chinese_chars": False}},
        ),
        "cut_on_the_left": ("bert", {whole: wordpiece, config: {"truncation_side": "left"}}),
        "generic_wordpiece": ("bert", {whole: wordpiece, config: named}),
        "generic_unigram_with_types": (
            "bert",
            {
                whole: unigram,
                config: generic
                | {"pad_token": "<pad>", "model_input_names": ["input_ids", "token_type_ids"]},
            },
        ),
        "roberta": ("roberta", {whole: bpe}),
        "roberta_prefix_space": ("roberta", {whole: bpe, config: {"add_prefix_space": True}}),
        "vocab_json": ("roberta", {"vocab.json": bpe["model"]["vocab"], "merges.txt": merges}),
        "xlm-roberta": ("xlm-roberta", {whole: unigram}),
        "modernbert": ("modernbert", {whole: modern, config: named}),
        "mpnet": ("mpnet", {"vocab.txt": mpnet_lines}),
        "electra": ("electra", {whole: wordpiece}),
        "camembert": (
            "camembert",
            {whole: camembert, config: {"additional_special_tokens": unused[0:3:2]}},
        ),
        "deberta_spm": ("deberta-v2", {"spm.model": sentencepiece_model()}),
        "deberta_uncased": (
            "deberta-v2",
            {whole: bert_unigram, config: {"do_lower_case": True}},
        ),
    }


def record_tokenizers(root: Path) -> None:
    texts = mixed_texts(300, seed=2)
    write(root / "texts.json", texts)
    for name, (model_type, files) in tokenizer_layouts().items():
        folder = root / "tokenizers" / name
        if folder.exists():
            continue
        for file, content in (files | {"config.json": {"model_type": model_type}}).items():
            write(folder / file, content)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        pairs = tokenizer(texts[:20], texts[20:40], truncation=True, max_length=24)
        expected = {
            "ids": tokenizer(texts, add_special_tokens=False)["input_ids"],
            "pair_ids": pairs["input_ids"],
            "pair_types": pairs.get("token_type_ids"),
        }
        write(folder / "expected.json", expected)


def record_offsets(root: Path) -> None:
    """Each token's characters, for a tokenizer of each kind."""
    texts, recorded = mixed_texts(60, seed=2), {}
    for name in "vocab_txt", "vocab_txt_crlf_cased", "roberta", "modernbert", "deberta_spm":
        tokenizer = transformers.AutoTokenizer.from_pretrained(root / "tokenizers" / name)
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        recorded[name] = encoded["offset_mapping"]
    write(root / "offsets.json", recorded)


def model_configs() -> dict[str, tuple[str, str, dict[str, object]]]:
    """For each recorded variant: its family, its tokenizer's layout, and what is unusual in it."""
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    bert = shape | {"intermediate_size": 24, "max_position_embeddings": 66}
    modern = bert | {"num_hidden_layers": 2, "local_attention": 6, "pad_token_id": 0}
    modern |= {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    biases = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
    distil = shape | {"hidden_dim": 24, "max_position_embeddings": 66, "activation": "relu"}
    deberta = bert | {"relative_attention": True, "pos_att_type": "p2c|c2p"}
    v3 = {"position_buckets": 8, "max_relative_positions": 24, "position_biased_input": False}
    v3 |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "num_hidden_layers": 2}
    v2 = {"conv_kernel_size": 3, "max_relative_positions": 6, "type_vocab_size": 2}
    return {
        "mpnet": ("mpnet", "mpnet", bert | {"num_hidden_layers": 2, "hidden_act": "relu"}),
        "electra": ("electra", "electra", bert | {"embedding_size": 8, "hidden_act": "relu"}),
        "camembert": ("camembert", "camembert", bert),
        "deberta-v2": ("deberta-v2", "deberta_uncased", deberta | v2),
        "deberta-v3": ("deberta-v2", "deberta_spm", deberta | v3 | {"pooler_hidden_act": "tanh"}),
        "bert": ("bert", "vocab_txt", bert | {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        "distilbert": ("distilbert", "vocab_txt", distil),
        "roberta": ("roberta", "roberta", bert | {"type_vocab_size": 1, "hidden_act": "silu"}),
        "xlm-roberta": ("xlm-roberta", "xlm-roberta", bert),
        "modernbert": ("modernbert", "modernbert", modern | {"classifier_pooling": "mean"}),
        "modernbert_with_biases": (
            "modernbert",
            "modernbert",
            modern
            | biases
            | {
                "classifier_activation": "silu",
                "layer_types": ["sliding_attention", "full_attention"],
                "local_rope_theta": 10.0,
                "global_rope_theta": 100.0,
            },
        ),
    }


def record_models(root: Path) -> None:
    heads = {
        "mlm": transformers.AutoModelForMaskedLM,
        "sequence": transformers.AutoModelForSequenceClassification,
        "token": transformers.AutoModelForTokenClassification,
        "answer": transformers.AutoModelForQuestionAnswering,
    }
    texts = ["a cab, bad Ace!", "бав гд 一丁 é, dab " * 2 + "e", "E", "abc de 012 ed cba"]
    for name, (model_type, layout, options) in model_configs().items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(root / "tokenizers" / layout)
        for head, auto_class in heads.items():
            if (folder := root / "models" / name / head).exists():
                continue
            labels = {} if head in ("mlm", "answer") else {"id2label": dict(enumerate(TAGS))}
            config = transformers.AutoConfig.for_model(
                model_type, vocab_size=len(tokenizer), **options, **labels
            )
            model = auto_class.from_config(config).eval()
            torch.manual_seed(0)
            for parameter in model.parameters():  # in eighths, which compress well
                parameter.data = torch.round(4 * torch.randn_like(parameter)) / 8
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)

            pairs = texts[::-1] if head in ("sequence", "answer") else None
            inputs = tokenizer(texts, pairs, padding=True, truncation=True, max_length=64)
            with torch.no_grad():
                outputs = model(**inputs.convert_to_tensors("pt"))
            logits = torch.stack(outputs[:2], -1) if head == "answer" else outputs.logits[..., :8]
            expected = {"texts": texts, "pairs": pairs, "logits": logits.tolist()}
            expected |= {key: value.tolist() for key, value in inputs.items()}
            if head == "sequence" and model_type in ("mpnet", "deberta-v2"):
                model(**inputs).logits[:, 0].sum().backward()
                gradients = {key: x.grad for key, x in model.named_parameters()}
                safetensors.torch.save_file(gradients, folder / "gradients.safetensors")
            if head == "token" and name == "bert":
                pipeline = transformers.pipeline("ner", model=model, tokenizer=tokenizer)
                expected["entities"] = pipeline(texts, aggregation_strategy="first")
            write(folder / "expected.json", expected)


def write(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, default=float)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    root = Path(tempfile.mkdtemp())
    try:
        if Path(sys.argv[1]).exists():
            with tarfile.open(sys.argv[1]) as archive:
                archive.extractall(root, filter="data")
        record_tokenizers(root)
        record_offsets(root)
        record_models(root)
        write(root / "version.txt", f"transformers {transformers.__version__}\n")
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            archive.add(root, ".", filter=without_owner)
    finally:
        shutil.rmtree(root)


if __name__ == "__main__":
    main()
