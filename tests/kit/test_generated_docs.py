import runpy

from ggplug.backend import INCLUDE_FOLDER
from support.environments import REPOSITORY


def test_the_page_of_ops_is_current():
    page = runpy.run_path(REPOSITORY / "scripts/op_table.py")["page"]()
    remedy = "run `python scripts/op_table.py > docs/ops.md`"
    assert (REPOSITORY / "docs/ops.md").read_text("utf-8") == page, remedy


def test_the_table_of_architectures_is_current():
    page = runpy.run_path(REPOSITORY / "scripts/model_table.py")["page"]()
    remedy = "run `python scripts/model_table.py`"
    assert (REPOSITORY / "docs/models.md").read_text("utf-8") == page, remedy


def test_the_header_of_ops_is_current():
    header = runpy.run_path(REPOSITORY / "scripts/op_header.py")["header"]()
    remedy = "run `python scripts/op_header.py`"
    assert (INCLUDE_FOLDER / "ggplug_ops.h").read_text("utf-8") == header, remedy
