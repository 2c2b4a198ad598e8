from pathlib import Path

import numpy as np
import pytest

from npuopt.errors import InputError
from npuopt.frontend.labels import read_labels
from npuopt.frontend.sample_files import find

FILES = [Path("pets/a cat.png"), Path("pets/caf\u00e9.png")]


def read(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    return read_labels(tmp_path / "labels.csv", FILES, 2, 10)


@pytest.mark.parametrize(
    "text",
    [
        "3\n7\n",
        "3.000000000000000000e+00\n7.000000000000000000e+00\n",
        ",label\n0,3\n1,7\n",
        ",file,label\n0,caf\u00e9.png,7\n1,a cat.png,3\n",
        "a cat: 3\ncaf\u00e9: 7\n",
        "a cat.png,3,tabby\ncaf\u00e9.png,7,espresso\n",
        "caf\u00e9.png 7\na cat.png 3",
        "Pets,\n,\nfile,label\na cat.png,3,\n,\ncaf\u00e9.png,7,\n",
        "sep=;\nlabel;file\n3;a cat.png\n7;caf\u00e9.png\n",
        '# Two pets\n"a cat.png",,3.0\ncafe\u0301.png,,7.0\n',
    ],
)
def test_labels_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [3, 7]


@pytest.mark.parametrize("last", ["caf\u00e9.png,n/a", "caf\u00e9.png,7.5", "caf\u00e9.png,"])
def test_a_line_without_a_class_is_named(tmp_path, last):
    with pytest.raises(InputError, match="cannot read 'caf"):
        read(tmp_path, f"a cat.png,3\n{last}\n")


def test_labels_in_an_array_or_in_json(tmp_path):
    np.save(tmp_path / "labels.npy", [[3], [7]])
    (tmp_path / "list.json").write_text("[3, 7]")
    (tmp_path / "named.json").write_text('{"caf\\u00e9.png": 7, "a cat.png": 3}')
    for name in ("labels.npy", "list.json", "named.json"):
        assert read_labels(tmp_path / name, FILES, 2, 10) == [3, 7]

    np.save(tmp_path / "labels.npy", np.eye(2))
    with pytest.raises(InputError, match="one class number for each"):
        read_labels(tmp_path / "labels.npy", FILES, 2, 10)


def test_two_classes_for_one_file_are_refused(tmp_path):
    with pytest.raises(InputError, match="two classes for 'a cat"):
        read(tmp_path, "a cat.png 3\ncaf\u00e9.png 7\na cat.png 4")


def labelled_in_order(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    np.savetxt(folder / ".labels", range(len(names)))
    files = [file for (file,) in find(folder, ["x"], [])]
    labels = read_labels(folder / ".labels", files, len(names), len(names))
    return {file.relative_to(folder).as_posix(): label for file, label in zip(files, labels)}


@pytest.mark.parametrize("form", ["{}.npy", "frame_{}_left.png", "{}/image.png", "{:03}.npy"])
def test_labels_follow_the_numbers_in_the_names(tmp_path, form):
    names = [form.format(number) for number in range(12)]

    assert labelled_in_order(tmp_path, names) == {name: i for i, name in enumerate(names)}


def test_bare_labels_for_names_that_sort_in_two_ways_are_refused(tmp_path):
    with pytest.raises(InputError, match="sort in two ways"):
        labelled_in_order(tmp_path, ["21b.png", "3fa.png", "c07.png"])
