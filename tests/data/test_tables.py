"""CSV and TSV files as people and spreadsheets save them."""

import csv
import random

import pytest
from PIL import Image

from netslim import NetslimError
from netslim.data import as_source
from netslim.data.labels import vocabulary
from netslim.data.tables import read_table

TEXTS = ["good, very good", 'a "crème" of a film', "dull; too long"]
CLEAN = 'text,label\n"good, very good",1\n"a ""crème"" of a film",1\ndull; too long,0\n'
BODY = CLEAN.split("\n", 1)[1]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n\n"),
        CLEAN.replace(",1", ", 1.0 "),
        CLEAN + "Total,2\n",
        "Reviews of 2024\n\n" + CLEAN,
        " Sentence , LABEL \n" + BODY,
        "opinion,stars\n" + BODY,
        'sep=;\ntext;label\ngood, very good;1,0\n"a ""crème"" of a film";1,0\n"dull; too long";0,0\n',
        'sentence\tlabel\ngood, very good\t1\na "crème" of a film\t1\ndull; too long\t0\n',
        ',label,text,year\n0,1,"good, very good",1\n1,1,a "crème" of a film,2\n2,0,dull; too long,3\n',
    ],
)
def test_spellings_of_one_table(tmp_path, text):
    assert read(tmp_path, text)[:2] == (TEXTS, [1, 1, 0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings(tmp_path, encoding):
    assert read(tmp_path, CLEAN, encoding).inputs == TEXTS


def test_an_unmarked_encoding_is_not_guessed(tmp_path):
    with pytest.raises(NetslimError, match=r"line 3.*CSV UTF-8"):
        read(tmp_path, CLEAN, "cp1252")


def test_quotes_in_a_raw_tsv_are_characters(tmp_path):
    texts = ['" an open quote', "plain words", 'closed later "']
    assert read(tmp_path, "text\tlabel\n" + "".join(f"{text}\t0\n" for text in texts)).inputs == texts


def test_pairs_and_unlabelled_sentences(tmp_path):
    assert read(tmp_path, "premise,hypothesis,label\na b,c d,yes\n")[:2] == ([("a b", "c d")], ["yes"])
    assert read(tmp_path, "sentence\none, two\nthree, four\n")[:2] == (["one, two", "three, four"], None)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_csv_module_writes_comes_back(tmp_path, seed):
    draw = random.Random(seed)
    rows = [("x" + "".join(draw.choices('ab ,;"\t\n|é語', k=9)) + "x", draw.randrange(3)) for _ in range(9)]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=draw.choice(",;\t")).writerows([("text", "label"), *rows])
    assert list(zip(*read_table(tmp_path / "a.csv")[:2], strict=True)) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no samples"),
        ("text,label\n", "no samples"),
        (CLEAN + "no label,\n", "line 5: 'label' is missing"),
        (CLEAN + "a b,#DIV/0!\n", "line 5: the label '#DIV/0!'"),
        (CLEAN + "a, b,1\n", "line 5: 3 cells"),
        (CLEAN + '"cut off', "unclosed quote"),
        ("text,stars,year\na b,1,2\n", "Any of 'stars', 'year'"),
        ("file,label\nnone.png,1\n", "line 2: there is no file 'none.png'"),
    ],
)
def test_faults_name_the_line(tmp_path, text, message):
    with pytest.raises(NetslimError, match=message):
        read(tmp_path, text)


def test_tables_of_files_in_a_folder_with_splits(tmp_path):
    (tmp_path / "images").mkdir()
    for name, shade in (("a.png", 0), ("cafe\u0301 b.PNG", 255)):
        Image.new("L", (4, 4), shade).save(tmp_path / "images" / name)
    (tmp_path / "train.csv").write_text("file,label\na.png,cat\ncafé b.PNG,dog\n", "utf-8")
    (tmp_path / "test.csv").write_text("Class;Path\nDog;images\\café b.PNG\n", "utf-8")
    assert as_source(tmp_path).labels.tolist() == [0, 1]
    inputs, labels = as_source(tmp_path, split="test").head(1)
    assert inputs.mean() == pytest.approx(1) and labels.tolist() == [1]


@pytest.mark.parametrize(
    "text",
    [
        "a,b,label\n1.125,1200,0\n-0.5,7,1\n",
        "id;a;b;Label;Remarks\n1;1,125;1 200;0;fine\n2;−0,5;7;1;\n",
        "label\ta\tb\n0\t1.125\t1.2E3\n1\t-.5\t7\n",
    ],
)
def test_tables_of_numbers(tmp_path, text):
    inputs, labels, _, columns = read(tmp_path, text)
    assert columns == ["a", "b"]
    assert (inputs.tolist(), labels) == ([[1.125, 1200], [-0.5, 7]], [0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b,label\n0.5,"1,200",0\n1,2,1\n', "line 2: the value '1,200'"),
        ("a;b;label\n0,5;1.200;0\n1;2;1\n", "line 2: the value '1.200'"),
        ("a,b,c\n1,2,3\n", "whether 'a', 'c' or no column"),
    ],
)
def test_unclear_numbers_are_not_guessed(tmp_path, text, message):
    with pytest.raises(NetslimError, match=message):
        read(tmp_path, text)


def test_the_form_of_an_accent_does_not_reorder_classes():
    assert vocabulary(["Zèbre", "Ze\u0300bre ", "ant"]) == ["Zèbre", "ant"]
