"""A class's name means one thing in the whole package."""

import ast
import collections
from pathlib import Path

import jaxckpt

# Linen and NNX, or `jit` and its NNX form, have the same idea behind two front ends.
TWO_FRONT_ENDS = {"ConcatLinear", "DenseBlock", "LinearCrossEntropy", "Step"}
# These are public names, each in its own namespace.
PUBLIC = {"Policy", "Value"}


def test_no_two_classes_have_one_name():
    package, files = Path(jaxckpt.__file__).parent, collections.defaultdict(list)
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] != "models":
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    files[node.name.lstrip("_")].append(path.name)
    assert {name for name in files if len(files[name]) > 1} == TWO_FRONT_ENDS | PUBLIC
