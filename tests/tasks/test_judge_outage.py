"""A judge that is down stops whatever depends on it, and a judge that only stumbles doesn't."""

import asyncio
import contextlib
import functools
import socket
from types import SimpleNamespace

import pytest

import rljax
from rljax import cli
from rljax.checkpoints.store import Checkpoints
from rljax.config.fields import ScoringConfig
from rljax.data import cleaning
from rljax.models.tokenizer import Tokenizer
from rljax.rewards import EndpointJudge, generative_verifier, in_process
from rljax.rewards.judges import CutOff
from rljax.tasks.scoring import Scorer, open_pool
from rljax.tasks.task import Reward, Task
from tests import tiny


def verifier(state):
    """Returns a reward whose judge always gives `state.reply`."""

    def judge(conversations):
        return [state.reply] * len(conversations)

    return in_process(functools.partial(generative_verifier, judge=judge))


@pytest.fixture
def refusing_judge():
    """An endpoint judge whose port is ours, and on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield EndpointJudge(f"http://127.0.0.1:{closed.getsockname()[1]}/v1", "m", retries=0)


@pytest.fixture
def make_scorer(model):
    """Returns a function that takes reward functions, and gives a function that scores groups.

    A group is written as a string with one digit for each response. The right answer is 3.
    """
    tokenizer = Tokenizer(model)
    digits = {tokenizer.decode([token]): token for token in range(tiny.KNOWN_TOKENS)}

    with contextlib.ExitStack() as stack:

        def make(*functions, evaluation=False):
            rewards = tuple(Reward(f"r{i}", function) for i, function in enumerate(functions))
            tasks = [Task(name="default", train=tiny.ROWS, eval=tiny.ROWS, rewards=rewards)]
            pool = stack.enter_context(open_pool(tasks, ScoringConfig(workers=1)))
            scorer = Scorer(tasks, tokenizer, pool, 24, evaluation=evaluation)

            def score(*texts):
                groups = [
                    tiny.group([1], [tiny.response([digits[digit]]) for digit in text], number)
                    for number, text in enumerate(texts)
                ]
                for group in groups:
                    scorer.submit(group)
                return scorer.collect(groups)

            return score

        yield make


@pytest.mark.parametrize(
    ("reply", "cause"),
    [(None, "gave no reply"), (CutOff("Let me"), "max_tokens"), ("Perhaps", "was 'Perhaps'")],
)
@pytest.mark.parametrize("is_main", [True, False])
def test_a_judge_that_stops_giving_verdicts_is_an_error(make_scorer, reply, cause, is_main):
    state = SimpleNamespace(reply="No")
    others = [] if is_main else [tiny.low_ids]
    score = make_scorer(*others, verifier(state))
    score("3345", "3367")
    state.reply = reply
    with pytest.raises(rljax.RljaxError, match=f"'r{len(others)}'.*last 4 questions.*{cause}"):
        score("3345", "3367")


def test_an_outage_is_counted_over_batches_until_a_verdict_ends_it(make_scorer):
    # The judge is asked only about the responses that aren't 3.
    state = SimpleNamespace(reply=None)
    score = make_scorer(verifier(state))
    score("4444", "3333")  # One prompt may be too long for the judge.
    state.reply = "No"
    score("3334", "3333")
    state.reply = None
    score("3334", "3334")
    score("3333", "3333")
    with pytest.raises(rljax.RljaxError, match="last 4 questions"):
        score("3344", "3333")


def test_a_small_evaluation_is_stopped_too(make_scorer):
    score = make_scorer(verifier(SimpleNamespace(reply=None)), evaluation=True)
    with pytest.raises(rljax.RljaxError, match="answered none"):
        score("3", "4", "3")


@pytest.mark.parametrize("verdicts", [2, 3])
def test_a_judge_may_go_down_in_the_middle_of_an_evaluation(make_scorer, verdicts):
    replies = iter(["No"] * verdicts)
    reward = functools.partial(generative_verifier, judge=lambda _: [next(replies, None)])
    score = make_scorer(in_process(reward), evaluation=True)
    outage = pytest.raises(rljax.RljaxError, match="last 8 questions")
    with outage if verdicts == 2 else contextlib.nullcontext():
        score(*"4" * 10)


def test_an_outage_is_seen_through_a_users_function_in_a_worker(make_scorer, refusing_judge):
    async def mine(completions):
        chats = [[{"role": "user", "content": text}] for text in completions]
        return [reply == "Good" for reply in await asyncio.to_thread(refusing_judge, chats)]

    with pytest.raises(rljax.RljaxError, match=r"'r0' answered none.*Connection refused"):
        make_scorer(mine)("34", "56")


def test_no_other_reward_stands_in_for_one_whose_judge_failed(make_scorer):
    judged = verifier(SimpleNamespace(reply=None))
    mine = in_process(lambda prompts, completions, answer: judged(prompts, completions, answer))
    (group,) = make_scorer(mine, tiny.low_ids)("4444")
    assert group.main == 0


def test_a_run_whose_judge_goes_down_stops_with_its_last_step_saved(model, tmp_path):
    state = SimpleNamespace(reply="No")
    config = tiny.config(model, tmp_path, changes={"steps": 4})
    with pytest.raises(rljax.RljaxError, match="answered none"):
        for line in rljax.Trainer(config, data=tiny.ROWS, rewards={"judged": verifier(state)}):
            state.reply = None if line["step"] == 2 else "No"
    assert Checkpoints(tmp_path / "checkpoints").steps() == [2]
    assert len(tiny.read_lines(tmp_path / "metrics.jsonl")) == 2


def test_a_run_whose_reward_hides_an_outage_stops_too(model, tmp_path):
    config = tiny.config(model, tmp_path, changes={"steps": 5})
    with pytest.raises(rljax.RljaxError, match="every response of the last 3 steps"):
        rljax.train(config, data=tiny.ROWS, rewards=in_process(lambda answer: [None] * len(answer)))
    assert Checkpoints(tmp_path / "checkpoints").steps() == [3]


@pytest.mark.parametrize("role", ["judge", "voters"])
def test_cleaning_stops_when_a_model_is_down(refusing_judge, role):
    models = {"judge": refusing_judge, "voters": [refusing_judge] * 2}
    with pytest.raises(rljax.RljaxError, match=r"answered none of 6.*Connection refused"):
        cleaning.clean(tiny.ROWS, max_answer_chars=50, **{role: models[role]})


def test_a_prompt_with_no_score_has_no_pass_rate(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import rljax\n@rljax.rewards.in_process\n"
        "def some(scored):\n    return [1 if i < scored[0] else None for i in range(len(scored))]"
    )
    rows = [{"prompt": "a", "scored": count} for count in (0, 2, 8)]
    files = [str(tiny.write_rows(tmp_path / "in.jsonl", rows)), str(tmp_path / "out.jsonl")]
    flags = [f"--config.rewards={tmp_path}/mine.py:some", "--config.rollout.max_new_tokens=24"]
    assert cli.main(["data", "profile", str(model), *files, *flags]) == 0
    assert [row["pass_rate"] for row in tiny.read_lines(tmp_path / "out.jsonl")] == [None, 0.25, 1]
