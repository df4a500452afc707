"""A family is one file."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

from mmserve.models.registry import all_families, servable_families
from support.families import ROWS

ROOT = Path(__file__).parents[2]


def test_a_model_type_stands_only_in_its_familys_file():
    files = defaultdict(set)
    for file in [*ROOT.glob("mmserve/**/*.py"), *ROOT.glob("api/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Constant):
                files[node.value].add(file.resolve())
    for model_type, family in all_families().items():
        assert files[model_type] == {Path(inspect.getfile(type(family))).resolve()}, model_type


def test_every_family_has_a_row_of_test_data():
    assert ROWS.keys() == servable_families().keys()
