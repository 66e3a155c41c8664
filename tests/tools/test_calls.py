"""What is called when, on which thread, and what is closed."""

import asyncio
import functools
import json
import sqlite3
import sys
import threading
from fractions import Fraction

import pytest

from rljax import RljaxError, tools
from rljax.checkpoints import store
from tests.tools import scripted
from tests.tools.scripted import Stage, add, call, echo, results

PATIENCE = 60  # Seconds. Only a test that fails waits that long.


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return functools.partial(Stage, scripted.write_tokenizer(tmp_path_factory.mktemp("ours")))


def as_tool(function):
    function.__doc__, function.__annotations__ = echo.__doc__, echo.__annotations__
    return function


def _first_drawn(own):
    """The first group's first response, however many groups overtake it."""
    while (group := own.scheduler.take(1)[0]).number:
        pass
    return group.responses[0]


def counting():
    """A class of environments, with a list of them."""

    class Counter:
        made = []  # noqa: RUF012

        def reset(self, **row):
            self.count, self.closed = 0, 0
            self.made.append(self)

        def bump(self, by: int) -> int:
            """Adds to the count.

            Args:
                by: How much.
            """
            self.count += by
            self.done = self.count >= 10
            return self.count

        def get_reward(self):
            return self.count

        def close(self):
            self.closed += 1

    return Counter


@pytest.mark.parametrize("schedule", ["sync", "segment", "sorted"])
def test_a_slow_tool_delays_only_its_own_episode(stage, schedule):
    others_ended, ended = threading.Event(), []

    @as_tool
    def wait(text):
        ended.extend([text] * (text == "last"))
        if len(ended) == 3:
            others_ended.set()
        return others_ended.wait(PATIENCE) if text == "slow" else text

    def turns(identity):
        words = ["slow"] if identity == (0, 0) else ["a", "b", "c", "last"]
        return [*(call("wait", text=word) for word in words), "Done."]

    # With one slot, the others can go on only if it gives that up.
    rollout = {"group_size": 4, "slots": 1, "schedule": schedule, "max_staleness": 1}
    own = stage(turns, tools=[wait], rollout=rollout | {"cohort_batches": 1})
    assert results(_first_drawn(own)) == ["True"]


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_run_together_up_to_the_limit(stage, is_async):
    barrier, inside, most = threading.Barrier(3), [], []

    def meet(text):
        inside.append(text)
        most.append(len(inside))
        barrier.wait(PATIENCE)
        inside.remove(text)
        return text

    async def meet_later(text):
        return await asyncio.to_thread(meet, text)

    tool = as_tool(meet_later if is_async else meet)
    turns = ["".join(call(tool.__name__, text=x) for x in "abc"), "Done."]
    own = stage(turns, tools=[tool], episodes={"concurrency": 3}, rollout={"group_size": 4})
    assert results(own.play()) == list("abc") and max(most) == 3 and len(most) == 12


def test_whatever_a_tool_does_the_episode_goes_on(stage):
    released, cancelled = threading.Event(), threading.Event()

    @as_tool
    def plain(text):
        return {
            "hangs": lambda: released.wait(PATIENCE),
            "raises": lambda: 1 / 0,
            "exits": sys.exit,
            "stops": lambda: next(iter([])),
            "huge": lambda: 10**5000,
            "long": lambda: "\ud800" + "x" * 129,
            "none": lambda: None,
        }[text]()

    @as_tool
    async def later(text):
        try:
            await asyncio.sleep(PATIENCE) if text == "hangs" else sys.exit()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    asked = [call("plain", text=x) for x in ("hangs", "raises", "exits", "stops", "huge")]
    asked += [call("later", text="hangs"), call("later", text="exits")]
    asked += [call("plain", text="long"), call("plain", text="none")]
    limits = {"timeout": 2.0, "max_chars": 100}
    response = stage(["".join(asked), "Done."], tools=[plain, later], episodes=limits).play()
    released.set()
    kinds = ["No answer in 2 s", "ZeroDivision", "SystemExit", "StopIteration", "no text"]
    *errors, long, none = results(response)
    for error, kind in zip(errors, [*kinds, "No answer", "SystemExit"], strict=True):
        assert error.startswith("{'error': ") and kind in error
    assert long == "?" + "x" * 99 + "\n[30 more characters were cut]" and none == "None"
    assert response.messages[-1]["content"] == "Done." and cancelled.wait(PATIENCE)


def test_an_environment_has_one_thread_and_its_calls_in_order(stage):
    class Table:
        def reset(self, prompt):
            self.database = sqlite3.connect(":memory:")  # It refuses any other thread.
            return " Use SQL."

        def run(self, text: str) -> list:
            """Runs SQL.

            Args:
                text: One statement.
            """
            return self.database.execute(text).fetchall()

        async def get_reward(self):
            return 0.5

    statements = ["create table t (x)", "insert into t values (7)", "select x from t"]
    own = stage(["".join(call("run", text=x) for x in statements), "7"], environment_factory=Table)
    response = own.play()
    assert results(response) == ["[]", "[]", "[(7,)]"] and response.episode.reward == 0.5
    assert "Q? Use SQL.<|im_end|>" in own.tokenizer.as_seen(own.group.prompt.token_ids)


def test_each_episode_of_a_group_sees_its_own_reset(stage):
    texts = [" Red.", " Rust and more.", None, " Tried at start-up."]

    class Varied:
        def reset(self):
            self.text = texts.pop()
            return self.text

    rollout = {"group_size": 3, "max_new_tokens": 5}
    own = stage(["A long answer."], environment_factory=Varied, rollout=rollout)
    own.play()
    for response in own.group.responses:
        lead = response.token_ids[~response.written].tolist()
        asked = own.tokenizer.encode(["Q?" + (response.environment.text or "")])[0]
        assert [*own.group.prompt.token_ids, *lead] == asked and response.length == 5


@pytest.mark.parametrize(
    ("turns", "rollout", "count"),
    [
        ([call("bump", by=2), "Done."], {}, 2),
        ([call("bump", by=1)], {"max_turns": 3}, 3),
        ([call("bump", by=5)], {}, 10),  # It is `done`.
        ([call("bump", by=1)], {"max_new_tokens": 9}, 0),
    ],
)
def test_an_environment_is_closed_once_however_the_episode_ends(stage, turns, rollout, count):
    kind = counting()
    own = stage(turns, environment_factory=kind, rollout=rollout | {"group_size": 2})
    response = own.play()
    assert response.episode.reward == count and response.messages[-1]["role"] == "assistant"
    assert [x.closed for x in kind.made] == [1, 1, 1]  # One was tried at start-up.
    own.toolbox.caller.close_all()
    assert [x.closed for x in kind.made] == [1, 1, 1]


def test_a_discarded_rollout_is_closed(stage):
    kind, all_begun, released = counting(), threading.Barrier(4), threading.Event()

    @as_tool
    def wait(text):
        all_begun.wait(PATIENCE)
        return text == "0" or released.wait(PATIENCE)

    rollout = {"schedule": "sorted", "max_staleness": 0, "slots": 4, "overlap_cohorts": False}
    own = stage(
        lambda identity: [call("wait", text=str(identity[0])), "Done."],
        tools=[wait],
        environment_factory=kind,
        rollout=rollout,
    )
    own.play()
    assert sorted(x.closed for x in kind.made[1:]) == [0, 0, 0, 1]
    own.scheduler.advance()
    assert [x.closed for x in kind.made[1:]] == [1, 1, 1, 1]
    released.set()


def test_an_environment_that_hangs_is_still_closed(stage):
    released = threading.Event()

    class Stuck(counting()):
        def respond(self, text):
            released.wait(PATIENCE)

    response = stage(["Hi."], environment_factory=Stuck, episodes={"timeout": 2.0}).play()
    assert response.environment.closed == 1 and "No answer" in response.episode.errors[0]
    released.set()


def test_reset_gets_copies_of_the_row(stage):
    class Spoiling:
        def reset(self, prompt):
            prompt.clear()

    own = stage(["Hi."], prompt=[{"role": "user", "content": "Q?"}], environment_factory=Spoiling)
    own.play()
    assert own.rows == [{"prompt": [{"role": "user", "content": "Q?"}]}]


@pytest.mark.parametrize("text", ["inf", "abc", "1/2", "done", "no text"])
def test_no_turn_stops_the_run_through_its_environment(stage, text, recwarn):
    class Fragile:
        heard = ""

        def reset(self): ...

        @property
        def done(self):
            return 1 / (self.heard != "done") < 0

        def respond(self, text):
            self.heard = text
            return {"1/2": "More.", "done": "More.", "no text": False}.get(text)

        def get_reward(self):
            return float(self.heard)

        def __getstate__(self):
            return Fraction(self.heard) if "/" in self.heard else {}

        def __setstate__(self, state): ...

    episode = stage([text, "x"], environment_factory=Fragile).play().episode
    assert episode.reward is None and "get_reward" in episode.reward_error
    assert len(episode.errors) == (text in ("done", "no text"))
    assert any("start an episode over" in str(x.message) for x in recwarn) == (text == "1/2")


def test_arguments_are_read_as_their_types(stage):
    def total(values: list[float], scale: int) -> float:
        """Adds up.

        Args:
            values: The terms.
            scale: A factor.
        """
        return scale * sum(values)

    given = [["1", 2], "[3, 4.5]", ["NaN"], "[" * 500 + "]" * 500, [True]]
    asked = [call("total", values=x) for x in given] + [call("total", values=[1], scale=9)]
    own = stage(["".join(asked), "Done."], tools=[functools.partial(total, scale=2)])
    response = own.play()
    assert results(response)[:2] == ["6", "15.0"] and len(response.episode.errors) == 4


def _through_a_checkpoint(own):
    own.scheduler.advance()
    index, arrays = store.encode_in_flight(own.scheduler.state())
    own.scheduler.close()
    own.scheduler = own.new_scheduler()
    own.scheduler.restore(store.decode_in_flight(json.loads(json.dumps(index)), arrays))


def _until_stuck(own, is_stuck):
    """Trains short groups until the first one is where the test wants it."""
    while not is_stuck(own.scheduler.groups.get(0)):
        assert own.scheduler.take(1)[0].number


IN_FLIGHT = {"schedule": "sorted", "slots": 2, "cohort_batches": 1, "max_staleness": 10**4}


def test_a_resume_makes_no_finished_call_again(stage):
    made, released = [], threading.Event()

    @as_tool
    def note(text):
        made.append(text)
        return text if text != "slow" or released.wait(PATIENCE) else None

    first = [call("note", text="a"), call("note", text="b") + call("note", text="slow"), "Done."]
    own = stage(lambda x: first if x == (0, 0) else ["Hi."], tools=[note], rollout=IN_FLIGHT)
    _until_stuck(own, lambda group: "slow" in made and group.responses[0].episode.results)
    _through_a_checkpoint(own)
    released.set()
    assert results(_first_drawn(own)) == ["a", "b", "slow"]
    assert sorted(made) == ["a", "b", "slow", "slow"]


@pytest.mark.parametrize("can_save", [False, True])
def test_a_resume_restores_an_environment_or_starts_its_episode_over(stage, can_save):
    released, waiting = threading.Event(), threading.Event()

    @as_tool
    def wait(text):
        waiting.set()
        return released.wait(PATIENCE)

    class Saving(counting()):
        def __getstate__(self):
            return {"count": self.count, "closed": 0}

        def __setstate__(self, state):
            vars(self).update(state)

    first = [call("bump", by=2), call("wait", text="") + call("bump", by=3), "Done."]
    own = stage(
        lambda x: first if x == (0, 0) else ["Hi."],
        tools=[wait],
        environment_factory=Saving if can_save else counting(),
        rollout=IN_FLIGHT,
    )
    _until_stuck(own, lambda group: waiting.is_set())
    _through_a_checkpoint(own)
    kept = own.scheduler.groups[0].responses[0].length
    assert bool(kept) == can_save == (own.scheduler.counters.restarted_episodes == 0)
    released.set()
    response = _first_drawn(own)
    assert results(response) == ["2", "True", "5"] and response.episode.reward == 5


def no_hints(a):
    """Has none.

    Args:
        a: Anything.
    """


def no_docstring(a: int) -> int:
    return a


class Failing:
    def reset(self, **row):
        raise KeyError("level")


class WithDoors:
    def reset(self): ...

    def close(self, door: str): ...


class WithHelper:
    def reset(self): ...

    def helper(self): ...


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": [no_hints]}, r"'no_hints' can't be described.*type hint"),
        ({"tools": [no_docstring]}, r"'no_docstring' can't be described.*no docstring"),
        ({"tools": [add, functools.wraps(add)(lambda a, b: 0)]}, "Two tools have the name 'add'"),
        ({"tools": "calculater"}, "Did you mean 'calculator'"),
        ({"tools": [3]}, "must be a function"),
        ({"environment_factory": Failing}, r"failed in reset: KeyError \(.*test_calls.py, line"),
        ({"environment_factory": Failing()}, "must be a class, or a function that makes one"),
        ({"environment_factory": WithDoors}, r"called as close\(self\), and is no tool"),
        ({"environment_factory": dict}, "needs a method reset"),
        ({"environment_factory": WithHelper}, "begin its name in WithHelper with an underscore"),
    ],
)
def test_bad_input_is_refused_at_start_up(stage, given, message):
    with pytest.raises(RljaxError, match=message):
        stage([], **given)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("123 * 456", "56088"),
        ("1,234 × 2 − 8 ÷ 4", "2466"),
        ("0.1 + 0.2", "0.3"),
        ("2^10 % 1000 // 5", "4"),
        ("-2 ** 2", "-4"),
        ("1 / 3", "0.3333333333333"),
        ("sqrt(144) + 1e3", "1012"),
        ("99 ** 20", str(99**20)),
    ],
)
def test_the_calculator(expression, value):
    assert tools.calculator(expression) == value


@pytest.mark.parametrize(
    "expression",
    [
        *("__import__('os')", "().__class__", "9 ** 9 ** 9", "1 / 0", "", "1 +", "sqrt(-1)"),
        *("1e999", "(" * 300 + "1" + ")" * 300, "-" * 499 + "x", "1,2", "2(3)", "sqrt", "..."),
    ],
)
def test_the_calculator_refuses_all_else(expression):
    with pytest.raises(ValueError):
        tools.calculator(expression)


def test_python_runs_in_the_sandbox(tmp_path):
    (secret := tmp_path / "secret").write_text("hidden")
    assert tools.python("import math\nprint('a')\nmath.comb(5, 2)") == "a\n10"
    with pytest.raises(RuntimeError, match=r"(?s)before.*FileNotFoundError"):
        tools.python(f"print('before')\nprint(open({str(secret)!r}).read())")


def test_bisection_wins_the_guessing_game_and_stubbornness_does_not():
    for seed in range(40):
        game, low, high, reply = tools.GuessTheNumber(), 1, 16, ""
        assert "from 1 to 16" in game.reset(seed=seed)
        while reply is not None:
            reply = game.respond(f"After 99 thoughts: {(guess := (low + high) // 2)}")
            low, high = (guess + 1, high) if reply == "Higher." else (low, guess - 1)
        assert game.get_reward() == 1
    game = tools.GuessTheNumber()
    game.reset(number=3)
    replies = [game.respond(text) for text in ("9", "none", "9" * 5000, "2", "9")]
    assert replies[::3] == ["Lower.", "Higher."] and replies[4] is None and not game.get_reward()
