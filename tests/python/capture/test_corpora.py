"""What becomes of text, conversations and token ids, in each of their formats."""

import functools
import gzip
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from support import flat

import latentd

TEXTS = ["The cat sat.", "  Où est-il ?", "A dog\u2028lay by the old door."]
LINES = [json.dumps({"id": n, "text": text}, ensure_ascii=False) for n, text in enumerate(TEXTS)]
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = torch.nn.Sequential(torch.nn.Embedding(60000, 2))


@functools.cache
def tokenizer_of(name, **options):
    return transformers.AutoTokenizer.from_pretrained(name, **options)


@pytest.fixture
def captured(cache):
    def samples(data, tokenizer=None, model=MODEL, **options):
        options = {"concatenate": False, "preprocessor": tokenizer or tokenizer_of(GPT2)} | options
        dataset = cache.capture("a", model, data, hooks={"x": "0"}, progress=False, **options)
        found = [dataset.read(key, "numpy") for key in dataset]
        cache.remove("a")
        return found

    return samples


def ids_of(samples):
    return [sample["tokens"].tolist() for sample in samples]


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "\n".join(lines),
        lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n",
        lambda lines: "\n\n" + " \n \t\n".join(lines) + "\n\n",
        lambda lines: "\r".join(lines),
        lambda lines: "".join(f"\ufeff{line}\n" for line in lines),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "A.JSONL", "a.jsonl.gz"])
def test_files_as_people_save_them_give_the_same_tokens(captured, tmp_path, name, save):
    content = save(TEXTS if name == "a.txt" else LINES).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert ids_of(captured(tmp_path / name)) == tokenizer_of(GPT2)(TEXTS).input_ids


def test_tables_folders_and_hugging_face_datasets_give_the_same_tokens(captured, tmp_path):
    columns = {"id": [0, 1, 2, 3], "body": [*TEXTS[:2], None, TEXTS[2]]}
    (tmp_path / "parts").mkdir()
    pq.write_table(pa.table(columns)[:2], tmp_path / "parts/part-2.parquet")
    pq.write_table(pa.table(columns)[2:], tmp_path / "parts/part-10.parquet")
    (tmp_path / "all.json").write_text(json.dumps(pa.table(columns).to_pylist(), indent=1))
    (table := datasets.Dataset.from_dict(columns)).save_to_disk(tmp_path / "saved")
    for data in (
        tmp_path / "parts",
        tmp_path / "all.json",
        tmp_path / "saved",
        table,
        table.to_iterable_dataset(),
    ):
        assert ids_of(captured(data, column="body")) == tokenizer_of(GPT2)(TEXTS).input_ids
    streamed = captured(f"hf:{tmp_path / 'parts'}", column="body")
    assert sorted(ids_of(streamed)) == sorted(tokenizer_of(GPT2)(TEXTS).input_ids)
    with pytest.raises(latentd.InvalidError, match=r"splits or entries \['train', 'test'\]"):
        captured(table.train_test_split(1))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Où".encode("cp1252"), "a.txt' is not UTF-8"),
        ("a.txt", "cat".encode("utf-16"), "is not UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "line 1 has NUL bytes"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not one whole JSON value"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', r"line 2 of .* \['txt'\], and not 'text'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 7}', "line 2 of .* the first was text"),
        ("a.jsonl.gz", gzip.compress(b'"a"\n' * 99)[:-9], "cannot read"),
        ("a.parquet", b"PAR1", "cannot read .*a.parquet"),
        ("a.csv", b"text\ncat", "no file that ends in .txt"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(captured, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(latentd.InvalidError, match=message):
        captured(tmp_path / name)


def test_special_tokens_are_where_each_kind_of_model_had_them(captured):
    def words(tokenizer, **options):
        samples = captured(["a b c", "d e", "f g h i j k"], tokenizer, context=5, **options)
        return [tokenizer.decode(ids).replace("<|endoftext|>", "|") for ids in ids_of(samples)]

    assert words(tokenizer_of(GPT2), concatenate=True) == ["a b c|d", " e|f g h"]
    assert words(tokenizer_of(SMOL), concatenate=True) == ["a b c|d", " e|f g h"]
    with_start = tokenizer_of(GPT2, add_bos_token=True)
    assert words(with_start, concatenate=True) == ["|a b c|", "|d e||", "|f g h i"]
    bert, encoder = tokenizer_of("google-bert/bert-base-uncased"), torch.nn.Sequential(*MODEL)
    encoder.config = transformers.BertConfig()
    with pytest.warns(latentd.DataWarning, match="1 documents are longer than the context of 5"):
        alone = words(bert, model=encoder, concatenate=None)
    assert alone == ["[CLS] a b c [SEP]", "[CLS] d e [SEP]", "[CLS] f g h [SEP]"]
    assert words(bert, model=encoder, concatenate=True)[1] == "[CLS] [SEP] d e [SEP]"


def test_the_loss_mask_is_on_the_assistants_turns(captured):
    turns = [
        ("user", "assistant"),
        ("assistant", "user"),
        ("user", "And?"),
        ("assistant", "Où\nça"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    names = {"user": "human", "assistant": "gpt"}
    shared = [{"from": names[role], "value": content} for role, content in turns]
    tokenizer = tokenizer_of(SMOL)
    for data in ([messages], [{"id": 1, "conversations": shared}]):
        (sample,) = captured(data, tokenizer)
        assert tokenizer.decode(sample["tokens"]) == tokenizer.apply_chat_template(
            messages, tokenize=False
        )
        assert (
            tokenizer.decode(sample["tokens"][sample["loss_mask"]])
            == "user<|im_end|>Où\nça<|im_end|>"
        )


def test_token_ids_are_taken_as_they_are(captured, tmp_path):
    rows = np.arange(12, dtype=np.uint16).reshape(3, 4)
    np.save(tmp_path / "ids.npy", rows)
    for data in (rows, torch.tensor(rows.tolist()), rows.tolist(), tmp_path / "ids.npy"):
        assert ids_of(captured(data)) == rows.tolist()
    assert flat(ids_of(captured(rows, concatenate=True, context=5))) == list(range(10))
    padded = {"input_ids": [0, 7, 8], "attention_mask": [0, 1, 1], "loss_mask": [0, 0, 1]}
    (sample,) = captured([padded])
    assert (sample["tokens"].tolist(), sample["loss_mask"].tolist()) == ([7, 8], [False, True])
