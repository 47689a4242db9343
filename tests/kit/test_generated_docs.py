import runpy

from support.environments import REPOSITORY


def test_the_page_of_ops_is_current():
    page = runpy.run_path(REPOSITORY / "scripts/op_table.py")["page"]()
    remedy = "run `python scripts/op_table.py > docs/ops.md`"
    assert (REPOSITORY / "docs/ops.md").read_text("utf-8") == page, remedy


def test_the_table_of_architectures_is_current():
    page = runpy.run_path(REPOSITORY / "scripts/model_table.py")["page"]()
    remedy = "run `python scripts/model_table.py`"
    assert (REPOSITORY / "docs/models.md").read_text("utf-8") == page, remedy
