import sys

import numpy as np
import onnx
import pytest
from speech_models import encoder, save_tokenizer

import npuopt
from npuopt.errors import InputError
from npuopt.frontend.images import Preparation
from npuopt.frontend.normalization import InputSpec
from npuopt.frontend.samples import Media, load_samples

pytest.importorskip("tokenizers")
TEXT = "The cat sat.\nA café\n"
IDS = [[1, 4, 5, 6, 11, 2, 3, 3], [1, 8, 10, 2, 3, 3, 3, 3]]


@pytest.fixture
def read(tmp_path):
    def read(content, names=("input_ids",), shape=(1, 8), file="lines.txt", tokenizer=(), **media):
        (tmp_path / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        specs = [InputSpec(name, shape, np.dtype(np.int32)) for name in names]
        how = Media(save_tokenizer(tmp_path / "tokenizer.json", **dict(tokenizer)), **media)
        return load_samples([tmp_path / file], specs, Preparation(), how)

    return read


def rows(data, name="input_ids"):
    return [row for sample in data.samples for row in sample[name].tolist()]


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n") + "\x1a",
        TEXT.replace("\n", "\r"),
        "\n \n" + TEXT.replace("\n", " \t\n\n").rstrip(),
    ],
)
def test_each_line_is_a_sample_however_the_file_was_saved(read, content):
    assert rows(read(content)) == IDS


def test_the_mask_types_and_positions_follow_the_ids(read):
    data = read(TEXT, ["attention_mask", "token_type_ids", "tokens", "position_ids"])

    assert rows(data, "tokens") == IDS and data.samples[0]["tokens"].dtype == np.int32
    assert rows(data, "attention_mask")[1] == [1, 1, 1, 1, 0, 0, 0, 0]
    assert rows(data, "token_type_ids")[1] == [0] * 8
    assert rows(data, "position_ids")[1][:4] == [0, 1, 2, 3]


def test_the_tokenizer_says_where_and_what_to_pad_but_not_how_far(read):
    padding = {"strategy": {"Fixed": 128}, "direction": "Left", "pad_id": 0, "pad_type_id": 0}
    data = read(TEXT, tokenizer={"padding": padding | {"pad_token": "[UNK]"}})
    assert rows(data)[1] == [0, 0, 0, 0, 1, 8, 10, 2]


def test_a_long_line_keeps_its_last_special_token_and_is_reported(read):
    data = read(TEXT, shape=(1, 4))
    assert rows(data)[0] == [1, 4, 5, 2] and "1 lines" in data.notes[1]


def test_a_batch_has_a_line_in_each_row(read):
    assert rows(read(TEXT, shape=(3, 8))) == [*IDS, IDS[0]]


def test_a_model_with_state_reads_each_line_in_steps(read):
    data = read(TEXT, shape=(1, 1), is_stepwise=True)
    assert data.lengths == [6, 4] and np.ravel(rows(data)).tolist() == IDS[0][:6] + IDS[1][:4]


def test_a_list_of_arrays_is_not_taken_for_text(read, tmp_path):
    np.save(tmp_path / "a.npy", IDS)
    data = read("file\na.npy\n")
    assert rows(data) == IDS and "--tokenizer has no use" in data.notes[-1]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"content": " \n"}, "has no text"),
        ({"content": "a\n" * 100_001}, "over 100,000 lines"),
        ({"content": "text,label\ncat,1\n", "file": "a.csv"}, "is a table"),
        ({"content": TEXT, "names": ["input_ids", "speaker"]}, "not 'speaker'.*--input-value"),
        ({"content": TEXT, "shape": (1, 3, 8, 8)}, "needs an input of token ids"),
        ({"content": TEXT, "tokenizer": {"model": 3}}, "is no tokenizer.json"),
    ],
)
def test_refusals_name_the_cause(read, how, message):
    with pytest.raises(InputError, match=message):
        read(**how)


def test_a_missing_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match="extra `text`"):
        read(TEXT)


def test_an_open_length_fits_the_longest_line(tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/1.txt").write_text("cat\n")
    (tmp_path / "texts/2.txt").write_text("the cat sat on a mat .\n")
    save_tokenizer(tmp_path / "tokenizer.json")

    report = npuopt.optimize(
        encoder(), "rk3588", data=tmp_path / "texts", tokenizer=tmp_path
    ).report

    assert [list(x) for x in report.before.inputs.values()] == [[1, 16]] * 2
    assert report.check.verdict == "verified" and report.check.samples == 2


def test_text_without_a_tokenizer_is_told_the_flag(cli, tmp_path):
    onnx.save(encoder(), tmp_path / "m.onnx")
    (tmp_path / "lines.txt").write_text("the cat\n" * 9)
    code, said = cli("m.onnx -t rk3588 --data lines.txt")
    assert code == 2 and "--tokenizer" in said
