"""The default length of a packed row, for devices that aren't here."""

import pytest

import rljax
from rljax import assembly
from rljax.algorithms.loading import PluginLoader
from rljax.cli import plan
from rljax.config.validation import validate
from rljax.devices import hardware
from rljax.learner import memory
from rljax.models.architecture import read_architecture
from tests.devices import shapes

GIB = 2**30


def config_with(folder, changes):
    """Returns the config of Qwen3-1.7B with 16 prompts × 8 responses of up to 1,024 tokens."""
    config = rljax.recipe("lite_ppo")
    config.model.name = str(shapes.write_config("Qwen3-1.7B", folder))
    config.rollout.prompts = 16
    config.rollout.max_new_tokens = 1024
    config.update_from_flattened_dict(changes)
    return validate(config)


def row_lengths(folder, changes, kind="h100", count=1, grader_bytes=0):
    config = config_with(folder, changes)
    devices = hardware.of_accelerator(kind)
    spec = plan.abstract_spec(config, read_architecture(folder), devices, count)
    plugins = PluginLoader(config, print)
    learners = assembly.build_learners(spec, config, plugins, 512, grader_bytes=grader_bytes)
    return list(learners.policy.row_shapes_for([]).lengths)


@pytest.mark.parametrize(
    ("changes", "count", "expected"),
    [
        ({}, 1, [8192]),  # 16 × 8 × 1,024 tokens fill 16 rows of 8,192.
        ({"rollout.prompts": 15}, 1, [4096]),
        ({"optimizer.minibatches": 2}, 1, [4096]),
        ({}, 2, [4096]),
        ({"mesh.tensor": 2}, 2, [8192]),  # Both devices work on the same row.
        ({}, 64, [2048]),
        ({"data.supervised": True, "loss.surrogate": "cross_entropy"}, 1, [2048]),
        ({"learner.micro_batch_tokens": 3072}, 1, [3072]),
    ],
)
def test_rows_are_as_long_as_the_batch_can_fill(tmp_path, changes, count, expected):
    assert row_lengths(tmp_path, changes, count=count) == expected


def test_rows_are_shorter_where_memory_is_scarce(tmp_path):
    # The weights, Adam and the gradients take 25.6 GiB of the 64.1 that a plan may use.
    assert row_lengths(tmp_path, {}, grader_bytes=20 * GIB) == [8192]
    assert row_lengths(tmp_path, {}, grader_bytes=32 * GIB) == [2048]
    # Without recomputation a token keeps over 2 MiB, so 8,192 tokens exceed a third of the rest.
    assert row_lengths(tmp_path, {"learner.remat": False}) == [4096]


def test_rows_that_a_long_response_needs_anyway_serve_for_short_ones_too(tmp_path):
    changes = {"rollout.max_new_tokens": 4096}
    assert row_lengths(tmp_path, changes, grader_bytes=32 * GIB) == [4096, 4608]


def test_a_tpu_keeps_short_rows(tmp_path):
    assert row_lengths(tmp_path, {}, kind="v5p") == [2048]


def test_the_estimate_covers_a_cpus_short_rows_which_keep_their_activations(tmp_path):
    def activation_bytes(new_tokens):
        config = config_with(tmp_path, {"rollout.max_new_tokens": new_tokens})
        spec = plan.abstract_spec(config, read_architecture(tmp_path), hardware.detect(), 1)
        learners = assembly.build_learners(spec, config, PluginLoader(config, print), 512)
        return memory.update_bytes(learners.all)["activations"]

    # Either run has rows of 1,536 tokens. Only the second has longer ones, which are recomputed.
    assert activation_bytes(2048) == activation_bytes(1024)


def test_the_plan_gives_the_length(tmp_path):
    config = config_with(tmp_path, {"rollout.max_new_tokens": 8192, "data.max_prompt_tokens": 512})
    expected = "micro-batches: 8,192 tokens on each device, or up to 8,704 for a long response"
    assert expected in "".join(plan.plan(config, "h100", 1))
