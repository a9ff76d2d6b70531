"""The program of docs/recipes/add-packages.md, as it is written there."""

from tests.support.docs import write_block
from tests.support.stage import shell


def test_a_handler_imports_shared_code_by_its_path_from_the_app(tmp_path):
    write_block("docs/recipes/add-packages.md", "functions/shared/dates.py", tmp_path)
    write_block("docs/recipes/add-packages.md", "functions/due/handler.py", tmp_path)
    (tmp_path / "cdk.json").write_text("{}")
    (tmp_path / "due.txt").write_text("2031-03-01\n")
    ran = shell("run", "due", "due.txt", cwd=tmp_path)
    assert (ran.code, ran.out.strip()) == (0, "2031"), ran.err
