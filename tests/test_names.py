"""A class's name means one thing in the whole package, and so does a type's in the compiler."""

import ast
import collections
import re
from pathlib import Path

import jaxckpt

PACKAGE = Path(jaxckpt.__file__).parent
# Linen and NNX have the same idea behind two front ends.
TWO_FRONT_ENDS = {"ConcatLinear", "DenseBlock", "LinearCrossEntropy"}
# These are public names, each in its own namespace.
PUBLIC = {"Policy", "Value"}


def statements(folders):
    paths = (path for folder in folders for path in (PACKAGE / folder).rglob("*.py"))
    ours = (path for path in paths if path.relative_to(PACKAGE).parts[0] != "models")
    return [node for path in ours for node in ast.parse(path.read_text()).body]


def repeated(names):
    counts = collections.Counter(name.lstrip("_") for name in names)
    return {name for name, count in counts.items() if count > 1}


def test_no_two_classes_have_one_name():
    classes = (node.name for node in statements([""]) if isinstance(node, ast.ClassDef))
    assert repeated(classes) == TWO_FRONT_ENDS | PUBLIC


def test_no_two_types_of_the_compiler_have_one_name():
    nodes = statements(["_planner", "_step"])
    classes = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    targets = (ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign))
    aliases = [name for name in targets if re.fullmatch(r"_?([A-Z][a-z]+)+", name)]
    assert len(aliases) > 20 and not repeated(classes + aliases)
