"""Qwen3-4B on four H100s that train and four that sample. It is compiled, and nothing is run."""

import re

import jax
import pytest

from rljax import assembly
from rljax.algorithms.loading import PluginLoader
from rljax.cli import flags, plan, plan_compile
from rljax.config.validation import validate
from rljax.devices import hardware, sharding
from rljax.models.architecture import read_architecture
from rljax.models.weights import abstract_params
from rljax.rollout.ahead import abstract_copy
from tests.devices import shapes

pytestmark = pytest.mark.slow

FLAGS = {
    "model.name": "Qwen/Qwen3-4B-Base",
    "rollout.asynchronous": True,
    "rollout.devices": 4,
    "rollout.prompts": 64,
    "rollout.max_new_tokens": 4096,
}
# XLA's marks of an array in a host's memory, or on its way to or from there.
ON_THE_HOST = re.compile(r"S\(5\)|infeed|outfeed|is_host_transfer|MoveToHost")


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """The sampler and the learners."""
    arguments = [f"--config.{name}={value}" for name, value in FLAGS.items()]
    config = validate(flags.parse(["--config=lite_ppo", *arguments]))
    arch = read_architecture(shapes.write_config(config.model.name, tmp_path_factory.mktemp("4b")))
    spec = plan.abstract_spec(config, arch, hardware.of_accelerator("h100"), count=8)
    spec = plan_compile.spec_on_target_mesh(spec, "h100")
    learners = assembly.build_learners(spec, config, PluginLoader(config, print), 512)
    mesh = plan_compile.sampling_mesh(spec, 4, "h100")
    return assembly.build_sampler(spec, config, 512, learners=learners, mesh=mesh), learners


@pytest.mark.parametrize("name", ["decode", "gradient"])
def test_each_side_fits(sides, name):
    sampler, _ = sides
    program = plan_compile.programs_of_run(*sides)[name]
    assert program.mesh.size == 4
    total = plan_compile.compile_program(program, "gpu").total
    print(f"{name}: {total / 2**30:.1f} of {sampler.spec.hardware.memory_bytes / 2**30:.1f} GiB")
    assert total <= sampler.spec.hardware.memory_bytes


def test_each_weight_goes_in_four_pieces_and_never_by_the_host(sides):
    sampler, learners = sides
    source = learners.policy.spec
    params = abstract_params(source.weights, source.mesh)
    copies = abstract_copy(sampler.spec, shares_devices=False)
    routes = {
        name: sharding.find_route(like.shape, source.mesh, sampler.spec.mesh)
        for name, like in copies.items()
    }
    staged = {}
    arrived = {}
    for name, like in copies.items():
        staged[name], arrived[name] = (
            jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=end) for end in routes[name]
        )
    assert sharding.device_bytes(arrived) == pytest.approx(2 * 4.02e9 / 4, rel=0.01)

    for name in ("embedding", "down"):  # The two largest.
        for given, wanted in ((params, staged), (arrived, copies)):
            convert = sharding.converter(wanted[name].dtype, wanted[name].sharding)
            text = (
                convert.trace(given[name]).lower(lowering_platforms=("cuda",)).compile().as_text()
            )
            assert not ON_THE_HOST.search(text)
