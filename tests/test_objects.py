import json

import pytest

from regraft import RegraftError
from regraft.data.coco import read_coco
from regraft.data.coco_layout import coco_files


@pytest.mark.parametrize(
    "content", [{"classes": ["images"], "labels": {"images": 0}}, [{"data": {"image": "a.jpg"}, "annotations": []}]]
)
def test_json_of_another_kind_is_left_to_the_table_readers(tmp_path, content):
    (tmp_path / "labels.json").write_text(json.dumps(content))
    assert coco_files(tmp_path) == coco_files(tmp_path / "labels.json") == {}
    assert coco_files(tmp_path, tmp_path / "labels.json") == {}


@pytest.mark.parametrize(("text", "message"), [('{"images": [{"id"', "not valid JSON"), ('{"images": []}', "needs")])
def test_a_damaged_coco_file_gets_its_own_error(tmp_path, text, message):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(RegraftError, match=message):
        read_coco(coco_files(tmp_path / "labels.json")["train"])
