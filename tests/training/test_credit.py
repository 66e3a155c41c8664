import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rljax.config import AdvantageConfig, Config, RolloutConfig
from rljax.training import credit, metrics
from rljax.training.scoring import Scored
from rljax.training.tasks import Reward, Task
from tests import tiny

NAN = np.nan


def shaped(scores, lengths=None, *, rewards=None, limit=512, dynamic=False, **advantage):
    scores = np.array(scores, np.float32).reshape(len(scores), -1)
    rewards = rewards or [Reward(str(column), len) for column in range(scores.shape[1])]
    config = Config(
        rollout=RolloutConfig(max_new_tokens=limit, dynamic_sampling=dynamic),
        advantage=AdvantageConfig(**{"estimator": "grpo"} | advantage),
    )
    responses = [
        tiny.response([5] * n, limit=limit, ended=n < limit) for n in lengths or [3] * len(scores)
    ]
    scored = Scored(tiny.group([1], responses), [""] * len(scores), scores, 0)
    return credit.shape(scored, Task("t", [], [], tuple(rewards)), config), config


def assigned(*arguments, **options):
    group, config = shaped(*arguments, **options)
    return credit.assign([group], config)


def test_a_missing_main_reward_leaves_the_loss():
    result = assigned([[-1, 0], [-3, 0], [NAN, 5]])
    assert_allclose(result.advantages, [[0.7071, -0.7071, 0]], atol=1e-4)
    assert_array_equal(result.counted, [[True, True, False]])


def test_a_failed_auxiliary_reward_counts_as_its_groups_mean():
    rewards = [Reward("main", len, weight=2), Reward("other", len, weight=0.5)]
    assert_allclose(shaped([[1, 2], [0, 4], [0, NAN]], rewards=rewards)[0].total, [3, 2, 1.5])


def test_a_reward_that_is_missing_everywhere_changes_nothing():
    assert_array_equal(assigned([[1, NAN], [0, NAN]]).advantages, assigned([1, 0]).advantages)


def test_a_group_mean_invents_no_signal():
    assert not shaped([[0, 0.7]] * 7 + [[0, NAN]])[0].has_signal


def test_a_gate_caps_an_auxiliary_reward():
    rewards = [Reward("main", len), Reward("length", len, gate="main")]
    assert_allclose(
        shaped([[1, 0.9], [0.2, 0.9], [0.2, 0.1]], rewards=rewards)[0].total, [1.9, 0.4, 0.3]
    )


def test_the_overlong_penalty_counts_tokens():
    group, _ = shaped([1] * 4, [100, 384, 448, 512], overlong_share=0.25)
    assert_allclose(group.total, [1, 1, 0.5, 0])
    assert group.correct.all()


@pytest.mark.parametrize(
    ("mode", "total", "counted"),
    [("train", [1, 1], [1, 1]), ("mask", [1, 1], [1, 0]), ("zero", [1, 0], [1, 1])],
)
def test_truncated_responses(mode, total, counted):
    group, _ = shaped([1, 1], [3, 512], truncated=mode)
    assert_array_equal((group.total, group.counted), (total, counted))


def test_a_flat_group_counts_unless_dynamic_sampling_is_on():
    for dynamic, scale in ((False, np.std([1, 0, 5, 5], ddof=1)), (True, np.std([1, 0], ddof=1))):
        (mixed, config), (flat, _) = (
            shaped(s, dynamic=dynamic, estimator="lite_ppo") for s in ([1, 0], [5, 5])
        )
        result = credit.assign([mixed, flat], config)
        assert_allclose(result.advantages, [[0.5 / scale, -0.5 / scale], [0, 0]], atol=1e-5)
        assert result.counted[1].any() != dynamic


def test_loops_are_recognised():
    assert metrics.ends_in_loop([*range(30), *[1, 2, 3, 4, 5] * 3])
    assert metrics.ends_in_loop([7] * 12)
    assert not metrics.ends_in_loop([*range(30), 7, 7, 7])
    assert not metrics.ends_in_loop([*[1, 2, 3] * 9, 4])
