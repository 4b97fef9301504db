"""Labels are read to their end and have one meaning, or the command stops with a cure that works."""

import json
import shutil
import zipfile
from contextlib import suppress

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import save
from hypothesis import given, settings
from hypothesis import strategies as st

from regraft import RegraftError
from regraft.core.csv_output import save_table
from regraft.core.progress import collected_warnings
from regraft.data.names import warn_of_misspellings
from regraft.data.sources import open_splits
from regraft.data.tables.columns import Columns
from regraft.data.tables.label_cells import label_text, written_tags
from regraft.tasks.labels import ClassLabels
from regraft.tasks.whole_image.number_labels import NumberLabels
from regraft.tasks.whole_image.tag_labels import TagLabels

READERS = {"multilabel": TagLabels(), "regression": NumberLabels(), "classification": ClassLabels()}
VALUE_OF = {"multilabel": json.loads, "regression": float, "classification": str}
TAGS = [["bar", "ring"], ["ring"], ["bar"]]


def understood(data, labels=None, task=None, split="train"):
    """Return the label of each labelled image, as a list of tags, a number or a class. The task may be inferred."""
    splits = open_splits(data, labels, READERS[task].columns(Columns()) if task else Columns())
    task = task or next((name for name, own in READERS.items() if own.suits(splits["train"])), "classification")
    images = READERS[task].for_training(splits["train"])
    if split != "train":
        images = READERS[task].for_scoring(splits[split], list(READERS[task].class_counts(images)))
    return [VALUE_OF[task](name) for name in images.class_names()]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(8):
        save(folder / f"{number}.png")
    return folder


@pytest.fixture
def table(photos, tmp_path):
    def read(text, task=None, name="labels.csv", **keywords):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return understood(photos, tmp_path / name, task, **keywords)

    return read


@pytest.fixture
def column(table):
    def read(cells, task=None, separator=","):
        rows = [f'{n}.png{separator}"' + cell.replace('"', '""') + '"' for n, cell in enumerate(cells)]
        return table("\n".join([f"file{separator}label", *rows]), task)

    return read


@pytest.mark.parametrize(
    "cells",
    [
        ["['bar' 'ring']", "['ring']", "['bar']"],
        ["['bar'\n 'ring']", "ring", "bar"],
        ["('bar', 'ring')", "('ring',)", "{'bar'}"],
        ["array(['bar', 'ring'], dtype='<U4')", "[np.str_('ring')]", "frozenset({u'bar'})"],
        ['c("bar", "ring")', "ring", '{"choices": ["bar"]}'],
        ["[bar, ring]", "[ring]", "[bar]"],
        ["[bar ring]", "[ring]", "[bar]"],
        ["{bar,ring}", "{ring}", "{bar}"],
        ["bar;ring", "ring", "bar"],
        ["bar | ring", "ring", "bar;"],
    ],
)
def test_lists_and_recurring_parts_are_tags_unasked(column, cells):
    assert column(cells) == column(cells, "multilabel") == TAGS


@pytest.mark.parametrize(
    ("cells", "task", "expected"),
    [
        (["[0 2]", "[1]", "[]", ""], None, [["0", "2"], ["1"], []]),
        (["[1. 0. 1.]", "[0. 1. 0.]", "tensor([0, 0, 0])"], None, [["0", "2"], ["1"], []]),
        (["[ True False]", "[ True  True]"], None, [["0"], ["0", "1"]]),
        (["0 1 0", "1 1 0"], "multilabel", [["1"], ["0", "1"]]),
        (["[1, 0]", "[0, 1]"], None, ["0", "1"]),
        (['["a;b"]', '["c d", "e"]'], None, [["a;b"], ["c d", "e"]]),
        (["a;b", "a", "b", ""], None, [["a", "b"], ["a"], ["b"], []]),
        (["a;b", "a", "b", ""], "classification", ["a;b", "a", "b"]),
        (["['a']", "['b']"], "classification", ["a", "b"]),
        (["sea lion", "fish"], "multilabel", [["sea lion"], ["fish"]]),
        (["a, b c", "b c", "a"], "multilabel", [["a", "b c"], ["b c"], ["a"]]),
        (["[draft]", "final", "old"], None, ["[draft]", "final", "old"]),
        (["(0, 5]", "(5, 9]"], None, ["(0, 5]", "(5, 9]"]),
        (["red apple", "red pear", "old apple", "old pear"], None, ["red apple", "red pear", "old apple", "old pear"]),
        (["Cat", "cat", "cat", "sea  lion", "Sealion", "sea lion"], None, ["cat"] * 3 + ["sea lion"] * 3),
        (["1", "1.0", "2.50", "2.5", "a", "A", "007"], "classification", ["1", "1", "2.5", "2.5", "a", "A", "007"]),
        (["3.5%", "7.25 %", "n/a", "12%"], None, [3.5, 7.25, 12]),
        (["1,5 kg", "2,25kg", "#DIV/0!", "1.000,5 KG"], None, [1.5, 2.25, 1000.5]),
        (["$1,200.50", "-$3"], None, [1200.5, -3]),
        (["1,5", "2,5", "1,2", "2"], None, [1.5, 2.5, 1.2, 2]),
        (["1.075", "940"], None, [1.075, 940]),
        (["0.5", "1.5"] * 2, None, ["0.5", "1.5"] * 2),
    ],
)
def test_what_cells_mean(column, cells, task, expected):
    assert column(cells, task) == expected


@pytest.mark.parametrize(
    ("cells", "task", "expected"),
    [
        (["a;b", "c"], "multilabel", [["a", "b"], ["c"]]),
        (["pet|cat", "pet|dog"], "classification", ["pet|cat", "pet|dog"]),
        (["bar ring", "ring", "bar"], "multilabel", TAGS),
        (["bar, ring", "ring", "bar"], "multilabel", TAGS),
        (["0 2", "1 2", "0", "2"], "multilabel", [["0", "2"], ["1", "2"], ["0"], ["2"]]),
        (["a b", "b c", "a c"], "multilabel", [["a", "b"], ["b", "c"], ["a", "c"]]),
        (["a+b", "a", "b"], "classification", ["a+b", "a", "b"]),
        (["3", "14", "15", "92", "65"], "regression", [3, 14, 15, 92, 65]),
        (["3%", "14%", "15%", "92%", "65%"], "classification", ["3%", "14%", "15%", "92%", "65%"]),
    ],
)
def test_two_readings_stop_and_naming_the_task_works(column, cells, task, expected):
    with pytest.raises(RegraftError, match=f"--task {task}"):
        column(cells)
    assert column(cells, task) == expected


@pytest.mark.parametrize(
    ("cell", "others", "message", "cured", "expected"),
    [
        ("['a', 'b'", ["['a']"], "Line 2 .* starts like a list", '["a", "b"]', ["a", "b"]),
        ("['a'] and b", ["c"], "starts like a list", '["a", "b"]', ["a", "b"]),
        ("[0 1 ... 9]", ["[1]"], r"'\[0 1 \.\.\. 9\]'", "[0 9]", ["0", "9"]),
        ("[0.2, 0.8]", ["[1]"], "not a label of a whole image", "[1, 2]", ["1", "2"]),
        ("a|b", ["a;c", "c;d", "d"], r"both ; and \|", '["a|b"]', ["a|b"]),
        ("[‘a’, ‘b’]", ["['a']"], "starts like a list", '["a", "b"]', ["a", "b"]),
        ("a/b", ["a;b", "a", "b"], "unclear which tags 'a/b'", '["a/b"]', ["a/b"]),
        ("(a;b)", ["a;b", "a", "b"], "unclear which tags", "b;a", ["a", "b"]),
        ("a\nb", ["c"], "several lines", "ab", "ab"),
        ("007", ["7", "8"], "'007', '7'.* one class or two", "a007", "a007"),
        ("1.10", ["1.1", "1.9"] * 2, "'1.1', '1.10'", "v1.10", "v1.10"),
        ("300 g", ["1.5 kg", "2.5 kg"], r"0\.png has the label '300 g'", "0.3 kg", 0.3),
        ("1.5 g", ["2.5 kg"], "is not a number like", "1.5 kg", 1.5),
        ("1,500", ["2", "3"], "could be 1500 or 1.5.*add a 0", "1,5000", 1.5),
        ("x" * 100_000, ["b"], "100,000 characters", "x", "x"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_cell_that_fits_no_grammar_is_shown_and_its_cure_works(column, cell, others, message, cured, expected):
    with pytest.raises(RegraftError, match=message) as stop:
        column([cell, *others])
    assert len(str(stop.value)) < 500
    assert column([cured, *others])[0] == expected


def test_a_dot_among_semicolons_may_part_thousands(column):
    with pytest.raises(RegraftError, match=r"could be 1\.075 or 1075"):
        column(["940", "1.075"], "regression", ";")
    cured = [column(["940", cell], "regression", ";")[1] for cell in ("1075", "1.0750")]
    assert (cured, column(["0.5", "1.075"], None, ";")) == ([1075, 1.075], [0.5, 1.075])
    assert column(["1", "1,5", "2", "2,5"] * 2, None, ";")[:2] == ["1", "1,5"]


def test_splits_share_their_separator_and_their_spellings(table, caplog):
    text = "file,label,split\n0,flat bar,\n1,tall bar,\n2,Flat Bar|ring,test"
    assert table(text, "multilabel", split="test") == [["flat bar", "ring"]]
    assert table("file,label,split\n0,cat,\n1,1,\n2,CAT,test\n3,1.0,test", split="test") == ["cat", "1"]
    assert "'CAT' as 'cat'" in caplog.text


def test_a_stored_model_keeps_the_twins_that_it_learnt(photos):
    images = open_splits(photos, {"0.png": "Cat", "1.png": "cat", "2.png": "DOG"})["train"]
    known = ["cat", "dog", "Cat"]
    assert ClassLabels().for_scoring(images, known).labels_among(known).tolist() == [2, 0, 1]


def test_the_name_of_a_class_is_never_parsed(tmp_path, table):
    names = ["1.5", "[1]", "a", "a;b", "b"]
    for name in names:
        save(tmp_path / "set" / name / "1.png")
    assert understood(tmp_path / "set") == names
    assert understood(tmp_path / "set", task="multilabel") == [[name] for name in names]
    assert table("file,a;b,a,b\n0,1,0,0\n1,0,1,0\n2,0,0,1") == ["a;b", "a", "b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,bar,ring\n0,1,1\n1,-1,1\n2,1.0,-1.0", TAGS),
        ("file,bar,ring\n0,1,1\n1,0,1\n2,1,0\n3,,", TAGS),
        ("file,bar,ring\n0,1,1\n1,,1\n2,1,\n3,,", [*TAGS, []]),
        ("file,bar,Unlabeled,ring\n0,1,0,1\n1,0,0,1\n2,1,0,0\n3,0,1,0", TAGS),
        ("file,bar,Unlabeled,ring\n0,1,0,0\n1,0,0,1\n2,0,1,0", ["bar", "ring"]),
        ("file,bar,target,ring\n0,1,0,0\n1,0,1,0\n2,0,0,1", ["bar", "target", "ring"]),
        ("file,label,was_cancelled\n0,a,false\n1,b,\n2,c,true", ["a", "b"]),
        ("image,choice,annotation_id\n0,bar;ring,1\n1,ring,2\n2,bar,3\n3,,", TAGS),
        ("file,label,confidence\n0,ant,0.9\n1,b,1\n0,Ant,1", ["ant", "b"]),
    ],
)
def test_columns_of_marks_and_rows_without_a_label(table, text, expected):
    assert table(text) == expected


@pytest.mark.parametrize(
    ("text", "fault", "message"),
    [
        ("file,bar,ring\n0,1,1\n1,0,1\n2,1,0", "3,1.0,-1.0", "'-1.0'.*column 'ring'.*uncertain"),
        ("file,bar,ring\n0,1,1\n1,,1\n2,1,", "3,1,-1", "'-1'.*column 'ring'"),
        ("file,tag,Confidence\n0,bar,1\n0,ring,1\n1,ring,1\n2,bar,1", "3,ring,0", "'Confidence'.*line 6"),
        ("file,tag,gesehen\n0,bar,1\n0,ring,1\n1,ring,1\n2,bar,1", "2,ring,-1", "'gesehen'.*line 6"),
        ("file,bar,ring,confidence\n0,1,1,1\n1,0,1,1\n2,1,0,1", "3,1,0,0", "'confidence'"),
        ("file,tags,is_uncertain\n0,bar;ring,no\n1,ring,\n2,bar,no", "3,bar,yes", "'is_uncertain'"),
        ("file,tags,status\n0,bar;ring,done\n1,ring,\n2,bar,done", "3,bar,Rejected", "'status'"),
    ],
)
def test_a_row_that_is_denied_or_doubted_stops_and_deleting_it_works(table, text, fault, message):
    with pytest.raises(RegraftError, match=message):
        table(f"{text}\n{fault}", "multilabel")
    assert table(text, "multilabel") == TAGS


@pytest.mark.parametrize("box", ["xmin,ymin,xmax,ymax", "bbox_x,bbox_y,bbox_width,bbox_height", "X1,Y1,X2,Y2"])
def test_a_table_of_boxes_trains_no_classifier_until_they_are_deleted(table, box):
    with pytest.raises(RegraftError, match=r"holds boxes.*--task detection.*delete these columns"):
        table(f"file,class,{box}\n0,a,1,1,5,5\n1,b,1,1,5,5")
    assert table("file,class,width,height\n0,a,5,5\n1,b,5,5") == ["a", "b"]


def test_a_second_column_of_labels_and_an_open_quote_are_not_passed_over(table):
    with pytest.raises(RegraftError, match="--label-column"):
        table("file,label,label_2\n0,a,b\n1,b,")
    with pytest.raises(RegraftError, match="--label-column"):
        table("file,label,corrected_label\n0,a,b\n1,b,")
    with pytest.raises(RegraftError, match=r"Line 3 .* Close its quote"):
        table('file,label,note\n0,a,\n1,b,"odd\n2,c,')
    assert table('file,label,note\n0,a,\n1,b,"very\nodd"\n2,c,') == ["a", "b", "c"]


def test_lines_without_a_header_may_end_in_one_box_for_each_image(table):
    lines = "0.png\tsea lion\t0\t0\t63\t63\n1.png\tfish\t0\t0\t63\t63\n"
    assert table(lines, name="val.txt") == ["sea lion", "fish"]
    for text in (lines + "1.png\tfish\t9\t9\t20\t20", "0.png 1,1,5,5,0\n1.png 1,1,5,5,1"):
        with pytest.raises(RegraftError, match="Add a first line"):
            table(text, name="val.txt")
    marks = "0.png 1 1 0 0\n1.png 0 1 0 0\n2.png 1 0 0 0"
    with pytest.raises(RegraftError, match="Add a first line"):
        table(marks, name="val.txt")
    assert table(f"file bar ring c d\n{marks}", name="val.txt") == TAGS


def test_a_cancelled_annotation_is_not_an_image_without_tags(table):
    def task(number, *choices, **details):
        result = [{"type": "choices", "from_name": "kind", "value": {"choices": choices}}] if choices else []
        return {"data": {"image": f"{number}.png"}, "annotations": [{"result": result, **details}]}

    text = json.dumps([task(0, "a;b"), task(1, was_cancelled=True), task(2), task(3, "a")])
    assert table(text, "multilabel", "export.json") == [["a;b"], [], ["a"]]
    assert table(text, None, "export.json") == ["a;b", "a"]


def workbook(path, rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_merged_cell_holds_for_every_row_that_it_spans(photos, tmp_path):
    rows = [["Image"], ["file", "label"], ["0.png", "a"], ["1.png"], ["2.png", "b"], ["3.png"], ["4.png"]]
    assert understood(photos, workbook(tmp_path / "l.xlsx", rows, "A1:B1", "B3:B4", "B5:B6")) == list("aabb")


def test_a_small_workbook_that_unpacks_to_a_vast_one_is_refused(photos, tmp_path):
    path = workbook(tmp_path / "l.xlsx", [["file", "label"], ["0.png", "a"], ["1.png", "b"]])
    with zipfile.ZipFile(shutil.copy(path, tmp_path / "packed.xlsx"), "a", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("xl/worksheets/sheet2.xml", b"<row/>" * 4_000_000)
    wide = workbook(tmp_path / "wide.xlsx", [{"A": "0.png", "XFD": "a"}] * 800)
    for vast in (tmp_path / "packed.xlsx", wide):
        with pytest.raises(RegraftError, match=r"when unpacked; the limit is .*CSV"):
            understood(photos, vast)
    assert understood(photos, path) == ["a", "b"]


def shards(root, photos, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"image": [(photos / "0.png").read_bytes()], "label": ["a"]}), f"{root / name}.parquet")
    return root


def sizes(path):
    return {split: len(images) for split, images in open_splits(path).items()}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["part-00000-0a1b2c3d-11ee-c000.snappy", "part-00001-0a1b2c3d-11ee-c000.snappy"], {"train": 2}),
        (["d/train-00000-of-00002-0a1b2c3d4e", "d/train-00001-of-00002-ffeeddccbb", "d/test"], {"train": 2, "test": 1}),
        (["default/train/0000", "default/train/0001", "default/test/0000"], {"train": 2, "test": 1}),
    ],
)
def test_shards_of_one_series_are_merged(tmp_path, photos, names, expected):
    assert sizes(shards(tmp_path, photos, *names)) == expected


@pytest.mark.parametrize(
    ("names", "cure"),
    [
        (["train-00000-of-00001", "extra-00000-of-00001"], "extra-00000-of-00001.parquet"),
        (["train", "test_a", "test_b"], "test_a.parquet"),
        (["fold_0", "fold_1"], "fold_0.parquet"),
        (["big/train-0", "small/train-0"], "big"),
        (["big/train/0", "small/test/0"], "big/train"),
    ],
)
def test_shards_of_other_configs_or_unknown_splits_stop_and_naming_one_works(tmp_path, photos, names, cure):
    with pytest.raises(RegraftError, match="different configs, folds or unknown splits") as stop:
        sizes(shards(tmp_path, photos, *names))
    assert f"such as {tmp_path / cure}." in str(stop.value)
    assert sizes(tmp_path / cure) == {"train": 1}


def test_held_images_with_a_box_each_need_their_label_named(tmp_path, photos):
    content = {"image": [(photos / "0.png").read_bytes()], "label": ["a"], "bbox": [[1, 1, 5, 5]]}
    pq.write_table(pa.table(content), tmp_path / "birds.parquet")
    with pytest.raises(RegraftError, match=r"holds boxes.*--label-column"):
        open_splits(tmp_path)
    assert open_splits(tmp_path, None, Columns(label="label"))["train"].classes == ("a",)


pieces = st.sampled_from([*"ab1 é'=+-@,;|\"[](){}\t", "\n", "\r", "a b", "[1]", "['", "1.5"])
texts = st.lists(pieces, min_size=1, max_size=4).map("".join)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(texts, min_size=4, max_size=4), st.lists(texts.map(label_text).filter(bool), min_size=1), st.data())
def test_what_regraft_writes_it_reads_back(tmp_path_factory, photos, stems, known, data):
    folder, files = tmp_path_factory.mktemp("set"), []
    for number, stem in enumerate(stems):
        with suppress(OSError):  # not every system allows every name
            files.append(shutil.copy(photos / "0.png", folder / f"{stem}{number}.png"))
    is_tags = data.draw(st.booleans())
    labels = [data.draw(st.lists(st.sampled_from(known), min_size=1, max_size=1 + is_tags)) for _ in files]
    cells = [written_tags(own, known) if is_tags else own[0] for own in labels]
    header = ["file", "labels" if is_tags else "label", "unfamiliar", "error"]
    save_table(folder / "rows.csv", header, [(f.name, cell, False, None) for f, cell in zip(files, cells, strict=True)])

    reader = READERS["multilabel" if is_tags else "classification"]
    images = reader.for_scoring(open_splits(folder / "rows.csv", None, reader.columns(Columns()))["train"], known)
    read = [set(json.loads(name)) if is_tags else {name} for name in images.class_names()]
    expected = {str(file): set(own) for file, own in zip(files, labels, strict=True)}
    assert dict(zip((item.content() for item in images.items), read, strict=True)) == expected


def test_no_line_of_a_table_starts_a_formula(tmp_path):
    save_table(tmp_path / "rows.csv", ["file", "label"], [("a\r=1+1", " =1"), ("\n=1", "@x")])
    assert (tmp_path / "rows.csv").read_bytes() == b'file,label\n"a\r=1+1",\' =1\n"\'\n=1",\'@x\n'


@pytest.mark.parametrize(
    ("name", "text", "task", "problem", "cured", "cured_task", "first"),
    [
        (
            "t.json",
            '[{"file": "0.png", "label": "a", "label": "b"}, {"file": "1.png", "label": "b"}]',
            None,
            "two different",
            ('"a", "label": "b"', '"a"'),
            None,
            "a",
        ),
        ("t.csv", "file,label\n0,1:30\n1,2:15\n2,0:45\n3,3:05", None, "like times", ("", ""), "classification", "1:30"),
        (
            "t.csv",
            "file,labels\n0,a:1;b:0\n1,a:0;b:1",
            "multilabel",
            "a mark",
            ("a:1;b:0\n1,a:0;b:1", "a\n1,b"),
            "multilabel",
            ["a"],
        ),
    ],
)
def test_labels_with_a_second_reading_stop(photos, tmp_path, name, text, task, problem, cured, cured_task, first):
    (tmp_path / name).write_text(text)
    with pytest.raises(RegraftError, match=problem):
        understood(photos, tmp_path / name, task)
    (tmp_path / name).write_text(text.replace(*cured))
    assert understood(photos, tmp_path / name, cured_task)[0] == first


@pytest.mark.parametrize(
    ("common", "rare", "doubted"),
    [
        ("RBC", "WBC", False),
        ("cat", "car", False),
        ("cat", "cta", True),
        ("cat", "catt", True),
        ("cat", "fact", False),
        ("rose", "rise", True),
    ],
)
def test_a_rare_name_is_doubted_only_where_it_looks_misspelt(common, rare, doubted):
    with collected_warnings() as warnings:
        warn_of_misspellings({common: 30, rare: 1})
    assert len(warnings) == doubted
