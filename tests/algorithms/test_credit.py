import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rljax import advantages
from rljax.algorithms import training_batch
from rljax.algorithms.loading import PluginLoader
from rljax.algorithms.training_batch import RewardCombiner
from rljax.config.fields import AdvantageConfig, Config, RolloutConfig, SelectionConfig
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Reward, Task
from rljax.training import metrics
from tests import tiny

NAN = np.nan


def weighed(
    scores, lengths=None, *, rewards=None, limit=512, dynamic=False, selection=None, **advantage
):
    scores = np.array(scores, np.float32).reshape(len(scores), -1)
    rewards = rewards or [Reward(str(column), len) for column in range(scores.shape[1])]
    config = Config(
        rollout=RolloutConfig(max_new_tokens=limit, dynamic_sampling=dynamic),
        advantage=AdvantageConfig(**{"estimator": "grpo"} | advantage),
        selection=SelectionConfig(**training_batch or {}),
    )
    responses = [
        tiny.response([5] * n, limit=limit, ended=n < limit) for n in lengths or [3] * len(scores)
    ]
    scored = ScoredGroup(tiny.group([1], responses), [""] * len(scores), scores, 0)
    weigher = RewardCombiner([Task("t", [], [], tuple(rewards))], config.advantage, limit)
    estimator = PluginLoader(config, print).estimator(len(weigher.dimensions))
    assigner = training_batch.AdvantageComputer(weigher, config.selection, estimator, dynamic)
    return assigner.weigh([scored], 1)[0], assigner


def assigned(*arguments, **options):
    group, assigner = weighed(*arguments, **options)
    return assigner.assign([group], 1)[0]


def test_a_missing_main_reward_leaves_the_loss():
    result = assigned([[-1, 0], [-3, 0], [NAN, 5]])
    assert_allclose(result.advantages, [[0.7071, -0.7071, 0]], atol=1e-4)
    assert_array_equal(result.counted, [[True, True, False]])


def test_a_failed_auxiliary_reward_counts_as_its_groups_mean():
    rewards = [Reward("main", len, weight=2), Reward("other", len, weight=0.5)]
    assert_allclose(weighed([[1, 2], [0, 4], [0, NAN]], rewards=rewards)[0].total, [3, 2, 1.5])


def test_a_reward_that_is_missing_everywhere_changes_nothing():
    assert_array_equal(assigned([[1, NAN], [0, NAN]]).advantages, assigned([1, 0]).advantages)


def test_a_group_mean_invents_no_signal():
    assert not weighed([[0, 0.7]] * 7 + [[0, NAN]])[0].has_signal


def test_a_gate_caps_an_auxiliary_reward():
    rewards = [Reward("main", len), Reward("length", len, gate="main")]
    assert_allclose(
        weighed([[1, 0.9], [0.2, 0.9], [0.2, 0.1]], rewards=rewards)[0].total, [1.9, 0.4, 0.3]
    )


def test_the_overlong_penalty_counts_tokens():
    group, _ = weighed([1] * 4, [100, 384, 448, 512], overlong_share=0.25)
    assert_allclose(group.total, [1, 1, 0.5, 0])
    assert group.correct.all()


@pytest.mark.parametrize(
    ("mode", "total", "counted"),
    [("train", [1, 1], [1, 1]), ("mask", [1, 1], [1, 0]), ("zero", [1, 0], [1, 1])],
)
def test_truncated_responses(mode, total, counted):
    group, _ = weighed([1, 1], [3, 512], truncated=mode)
    assert_array_equal((group.total, group.counted), (total, counted))


def test_being_cut_off_never_beats_a_negative_reward():
    assert_allclose(
        weighed([-0.9, -0.6, -0.5], [3, 9, 512], truncated="zero")[0].total, [-0.9, -0.6, -0.9]
    )


def test_a_flat_group_counts_unless_dynamic_sampling_is_on():
    for dynamic, scale in ((False, np.std([1, 0, 5, 5], ddof=1)), (True, np.std([1, 0], ddof=1))):
        (mixed, assigner), (flat, _) = (
            weighed(s, dynamic=dynamic, estimator="lite_ppo") for s in ([1, 0], [5, 5])
        )
        result, _ = assigner.assign([mixed, flat], 1)
        assert_allclose(result.advantages, [[0.5 / scale, -0.5 / scale], [0, 0]], atol=1e-5)
        assert result.counted[1].any() != dynamic


@pytest.mark.parametrize(("estimator", "kept"), [("gdpo", True), ("rdpo", True), ("grpo", False)])
def test_signal_is_judged_on_what_the_estimator_reads(estimator, kept):
    result = assigned([[2, 0, 0], [0, 1, 1]], dynamic=True, estimator=estimator)
    assert result.counted.all() == kept
    assert_allclose(result.advantages, np.array([[-0.7071, 0.7071]]) * kept, atol=1e-4)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("grpo", [0, -1.1547, 0, 0.5773, 0, 0.5773]), ("dr_grpo", [0, -0.6667, 0, 0.3333, 0, 0.3333])],
)
def test_rejected_responses_enter_no_statistic_but_stay_counted(estimator, expected):
    shortest = {"metric": "shortest", "keep": 3}
    lengths = [50, 20, 90, 30, 70, 40]
    result = assigned([1, 0, 1, 1, 0, 1], lengths, selection=shortest, estimator=estimator)
    assert_allclose(result.advantages, [expected], atol=1e-4)
    assert result.counted.all()


def test_token_efficiency_reads_the_weighted_sum_and_skips_the_unscored():
    rewards = [Reward("main", len), Reward("other", len, weight=10)]
    scores, efficient = (
        [[1, 0], [1, 1], [NAN, 9], [1, 0]],
        {"metric": "token_efficiency", "keep": 2},
    )
    group, _ = weighed(scores, [4, 20, 1, 2], rewards=rewards, selection=efficient)
    assert_array_equal(group.selected, [False, True, False, True])


def test_adaptive_counts_follow_the_quartiles_of_all_steps_so_far():
    counts, digest = training_batch.adaptive_counts(np.arange(8) / 8, 8, None)
    assert_array_equal(counts, [8, 8, 8, 8, 6, 6, 4, 4])
    counts, _ = training_batch.adaptive_counts(
        np.array([0.1, NAN, 0.9]), 8, json.loads(json.dumps(digest))
    )
    assert_array_equal(counts, [8, 8, 4])


@pytest.mark.parametrize("mean", [0, 0.1, -0.7, 1])
def test_a_mean_on_a_quartile_goes_to_the_harder_bucket(mean):
    assert_array_equal(training_batch.adaptive_counts(np.full(50, mean), 8, None)[0], 8)


@pytest.mark.parametrize("estimator", ["gdpo", "rdpo"])
def test_a_run_gets_the_pure_functions_advantages(estimator):
    scores = np.random.default_rng(0).random((6, 2))
    rewards = [Reward("a", len, weight=2), Reward("b", len)]
    result = assigned(scores, rewards=rewards, estimator=estimator, whitening_warmup=0)
    expected = advantages.gdpo(scores[None], [2, 1])
    if estimator == "rdpo":
        expected, _ = advantages.rdpo(advantages.init_whitening(2), scores[None], [2, 1], warmup=0)
    assert_allclose(result.advantages, expected, atol=1e-5)


def test_loops_are_recognised():
    assert metrics.ends_in_loop([*range(30), *[1, 2, 3, 4, 5] * 3])
    assert metrics.ends_in_loop([7] * 12)
    assert not metrics.ends_in_loop([*range(30), 7, 7, 7])
    assert not metrics.ends_in_loop([*[1, 2, 3] * 9, 4])
