import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rljax
from tests import tiny

PACKAGE = Path(rljax.__file__).parent
# Each part may import only those on earlier lines.
LAYERS = [
    {"errors", "buckets", "trajectories", "advantages"},
    {"importing", "losses", "diagnostics", "redaction"},
    {"plugins", "plugin_state"},
    {"config", "rewards"},
    {"devices", "data"},
    {"models"},
    {"checkpoints"},
    {"rollout", "learner"},
    {"tools"},
    {"tasks"},
    {"algorithms"},
    {"assembly"},
    {"policy_storage"},
    {"policy", "loaded_model"},
    {"training"},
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
    for module in tiny.PUBLIC_MODULES:
        assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_studies_and_examples_use_only_public_names():
    root = PACKAGE.parent
    speed = ["speed/*", "reference_step/*", "benchmark", "scheduling"]
    inside = {file for pattern in speed for file in root.glob(f"experiments/{pattern}.py")}
    files = {*root.glob("experiments/**/*.py"), *root.glob("examples/*.py")} - inside
    public = {"rljax", *(f"rljax.{name}" for name in rljax.__all__)}
    for module in tiny.PUBLIC_MODULES:
        public |= {f"{module.__name__}.{name}" for name in module.__all__}
    assert len(files) > 15
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = {prefix + alias.name for alias in node.names}
                assert {name for name in names if name.startswith("rljax")} <= public, file
