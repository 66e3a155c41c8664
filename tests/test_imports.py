import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rljax

PACKAGE = Path(rljax.__file__).parent
# Each part may import only those on earlier lines.
LAYERS = [
    {"errors", "buckets", "losses", "advantages"},
    {"importing", "storage", "hardware", "process"},
    {"sharding", "config", "rewards", "diagnostics"},
    {"hosts", "models", "recipes", "data"},
    {"rollout", "flags"},
    {"graders"},
    {"training"},
    {"serving", "planning", "curation", "reporting"},
    {"cli"},
    {"__main__"},
]


def test_imports_point_one_way():
    level = {part: index for index, parts in enumerate(LAYERS) for part in parts}
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rljax"):
                parts = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert all(part == own or level[part] < level[own] for part in parts), file


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("rljax.advantages, rljax.losses", {"transformers", "flax", "orbax"}),
        ("rljax.rollout.scheduler, rljax.cli, rljax.data", {"jax", "transformers"}),
        ("rljax.training.trainer", {"transformers", "jetstream"}),
    ],
)
def test_imports_stay_light(modules, unwanted):
    program = f"import sys, {modules}; print(*sys.modules)"
    assert not unwanted & set(
        subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )


def test_every_public_name_exists():
    for module in (
        rljax,
        rljax.advantages,
        rljax.losses,
        rljax.diagnostics,
        rljax.rewards,
        rljax.data,
    ):
        assert all(getattr(module, name).__doc__ for name in module.__all__)
