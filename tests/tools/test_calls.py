"""How tools and environments are called, closed and resumed, and the built-in ones."""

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
from tests.tools.scripted import PATIENCE, EpisodeHarness, add, as_tool, call, results

# Rollout settings under which a waiting episode stays in flight while other groups are trained.
IN_FLIGHT = {"schedule": "sorted", "slots": 2, "cohort_batches": 1, "max_staleness": 10**4}


@pytest.fixture(scope="module")
def make_harness(tmp_path_factory):
    return functools.partial(
        EpisodeHarness, scripted.write_tokenizer(tmp_path_factory.mktemp("ours"))
    )


def response_of_first_group(harness):
    """Returns the first response of group 0, however many groups finish before it."""
    while True:
        group = harness.scheduler.next_batch(1)[0]
        if group.number == 0:
            return group.responses[0]


def new_counter_class():
    """Returns a new environment class, whose `made` lists the objects that were reset."""

    class Counter:
        made = []  # noqa: RUF012

        def reset(self, **row):
            self.count = 0
            self.closed = 0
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


def close_counts(counter_class):
    return [environment.closed for environment in counter_class.made]


@pytest.mark.parametrize("schedule", ["sync", "segment", "sorted"])
def test_a_slow_tool_delays_only_its_own_episode(make_harness, schedule):
    others_ended = threading.Event()
    ended = []

    @as_tool
    def wait(text):
        if text == "last":
            ended.append(text)
        if len(ended) == 3:
            others_ended.set()
        return others_ended.wait(PATIENCE) if text == "slow" else text

    def turns(request_id):
        words = ["slow"] if request_id == (0, 0) else ["a", "b", "c", "last"]
        return [*(call("wait", text=word) for word in words), "Done."]

    # With one slot, the others can go on only if the waiting episode gives it up.
    rollout = {"group_size": 4, "slots": 1, "schedule": schedule, "max_staleness": 1}
    harness = make_harness(turns, tools=[wait], rollout=rollout | {"cohort_batches": 1})
    assert results(response_of_first_group(harness)) == ["True"]


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_run_together_up_to_the_limit(make_harness, is_async):
    barrier = threading.Barrier(3)
    running = []
    running_counts = []

    def meet(text):
        running.append(text)
        running_counts.append(len(running))
        barrier.wait(PATIENCE)
        running.remove(text)
        return text

    async def meet_later(text):
        return await asyncio.to_thread(meet, text)

    tool = as_tool(meet_later if is_async else meet)
    turns = ["".join(call(tool.__name__, text=text) for text in "abc"), "Done."]
    harness = make_harness(
        turns, tools=[tool], episodes={"concurrency": 3}, rollout={"group_size": 4}
    )
    assert results(harness.play()) == list("abc")
    assert max(running_counts) == 3 and len(running_counts) == 12


def test_whatever_a_tool_does_the_episode_goes_on(make_harness):
    released = threading.Event()
    cancelled = threading.Event()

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
            if text == "exits":
                sys.exit()
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    calls = [call("plain", text=text) for text in ("hangs", "raises", "exits", "stops", "huge")]
    calls += [call("later", text="hangs"), call("later", text="exits")]
    calls += [call("plain", text="long"), call("plain", text="none")]
    limits = {"timeout": 1.0, "max_chars": 100}
    response = make_harness(["".join(calls), "Done."], tools=[plain, later], episodes=limits).play()
    released.set()
    causes = ["No answer in 1 s", "ZeroDivision", "SystemExit", "StopIteration", "no text"]
    *errors, long, none = results(response)
    for error, cause in zip(errors, [*causes, "No answer", "SystemExit"], strict=True):
        assert error.startswith("{'error': ") and cause in error
    assert long == "?" + "x" * 99 + "\n[30 more characters were cut]" and none == "None"
    assert response.messages[-1]["content"] == "Done." and cancelled.wait(PATIENCE)


def test_an_environment_has_one_thread_and_its_calls_in_order(make_harness):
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
    harness = make_harness(
        ["".join(call("run", text=text) for text in statements), "7"], environment_factory=Table
    )
    response = harness.play()
    assert results(response) == ["[]", "[]", "[(7,)]"] and response.episode.reward == 0.5
    assert "Q? Use SQL.<|im_end|>" in harness.tokenizer.decode_verbatim(
        harness.group.prompt.token_ids
    )


def test_each_episode_of_a_group_sees_its_own_reset(make_harness):
    texts = [" Red.", " Rust and more.", None, " Tried at start-up."]

    class Varied:
        def reset(self):
            self.text = texts.pop()
            return self.text

    rollout = {"group_size": 3, "max_new_tokens": 5}
    harness = make_harness(["A long answer."], environment_factory=Varied, rollout=rollout)
    harness.play()
    for response in harness.group.responses:
        unshared = response.token_ids[~response.written].tolist()
        prompt = harness.tokenizer.encode(["Q?" + (response.environment.text or "")])[0]
        assert [*harness.group.prompt.token_ids, *unshared] == prompt and response.length == 5


@pytest.mark.parametrize(
    ("turns", "rollout", "count"),
    [
        ([call("bump", by=2), "Done."], {}, 2),
        ([call("bump", by=1)], {"max_turns": 3}, 3),
        ([call("bump", by=5)], {}, 10),  # It is `done`.
        ([call("bump", by=1)], {"max_new_tokens": 9}, 0),
    ],
)
def test_an_environment_is_closed_once_however_the_episode_ends(
    make_harness, turns, rollout, count
):
    counter_class = new_counter_class()
    harness = make_harness(
        turns, environment_factory=counter_class, rollout=rollout | {"group_size": 2}
    )
    response = harness.play()
    assert response.episode.reward == count and response.messages[-1]["role"] == "assistant"
    assert close_counts(counter_class) == [1, 1, 1]  # One was tried at start-up.
    harness.toolbox.executor.close_all()
    assert close_counts(counter_class) == [1, 1, 1]


def test_a_discarded_rollout_is_closed(make_harness):
    counter_class = new_counter_class()
    all_begun = threading.Barrier(4)
    released = threading.Event()

    @as_tool
    def wait(text):
        all_begun.wait(PATIENCE)
        return text == "0" or released.wait(PATIENCE)

    rollout = {"schedule": "sorted", "max_staleness": 0, "slots": 4, "overlap_cohorts": False}
    harness = make_harness(
        lambda request_id: [call("wait", text=str(request_id[0])), "Done."],
        tools=[wait],
        environment_factory=counter_class,
        rollout=rollout,
    )
    harness.play()
    assert sorted(close_counts(counter_class)[1:]) == [0, 0, 0, 1]
    harness.scheduler.advance()
    assert close_counts(counter_class)[1:] == [1, 1, 1, 1]
    released.set()


def test_an_environment_that_hangs_is_still_closed(make_harness):
    released = threading.Event()

    class Stuck(new_counter_class()):
        def respond(self, text):
            released.wait(PATIENCE)

    response = make_harness(["Hi."], environment_factory=Stuck, episodes={"timeout": 1.0}).play()
    assert response.environment.closed == 1 and "No answer" in response.episode.errors[0]
    released.set()


def test_reset_gets_copies_of_the_row(make_harness):
    class ClearsThePrompt:
        def reset(self, prompt):
            prompt.clear()

    harness = make_harness(
        ["Hi."], prompt=[{"role": "user", "content": "Q?"}], environment_factory=ClearsThePrompt
    )
    harness.play()
    assert harness.rows == [{"prompt": [{"role": "user", "content": "Q?"}]}]


@pytest.mark.parametrize("text", ["inf", "abc", "1/2", "done", "no text"])
def test_no_turn_stops_the_run_through_its_environment(make_harness, text, recwarn):
    class Fragile:
        """Each of its hooks fails for some text of the model's."""

        heard = ""

        def reset(self): ...

        @property
        def done(self):
            if self.heard == "done":
                raise ZeroDivisionError
            return False

        def respond(self, text):
            self.heard = text
            return {"1/2": "More.", "done": "More.", "no text": False}.get(text)

        def get_reward(self):
            return float(self.heard)

        def __getstate__(self):
            return Fraction(self.heard) if "/" in self.heard else {}

        def __setstate__(self, state): ...

    episode = make_harness([text, "x"], environment_factory=Fragile).play().episode
    assert episode.reward is None and "get_reward" in episode.reward_error
    assert len(episode.errors) == (1 if text in ("done", "no text") else 0)
    has_warned = any("start an episode over" in str(warning.message) for warning in recwarn)
    assert has_warned == (text == "1/2")


def test_arguments_are_read_as_their_types(make_harness):
    def total(values: list[float], scale: int) -> float:
        """Adds up.

        Args:
            values: The terms.
            scale: A factor.
        """
        return scale * sum(values)

    arguments = [["1", 2], "[3, 4.5]", ["NaN"], "[" * 500 + "]" * 500, [True]]
    calls = [call("total", values=values) for values in arguments] + [
        call("total", values=[1], scale=9)
    ]
    harness = make_harness(["".join(calls), "Done."], tools=[functools.partial(total, scale=2)])
    response = harness.play()
    assert results(response)[:2] == ["6", "15.0"] and len(response.episode.errors) == 4


def save_and_restore(harness):
    harness.scheduler.advance()
    index, arrays = store.encode_in_flight(harness.scheduler.state())
    harness.scheduler.close()
    harness.scheduler = harness.new_scheduler()
    harness.scheduler.restore(store.decode_in_flight(json.loads(json.dumps(index)), arrays))


def take_groups_until(harness, condition):
    """Takes the short groups that overtake group 0, until `condition` holds for that group."""
    while not condition(harness.scheduler.groups.get(0)):
        assert harness.scheduler.next_batch(1)[0].number != 0


def test_a_resume_makes_no_finished_call_again(make_harness):
    made = []
    released = threading.Event()

    @as_tool
    def note(text):
        made.append(text)
        return text if text != "slow" or released.wait(PATIENCE) else None

    first = [call("note", text="a"), call("note", text="b") + call("note", text="slow"), "Done."]
    harness = make_harness(
        lambda request_id: first if request_id == (0, 0) else ["Hi."],
        tools=[note],
        rollout=IN_FLIGHT,
    )
    take_groups_until(harness, lambda group: "slow" in made and group.responses[0].episode.results)
    save_and_restore(harness)
    released.set()
    assert results(response_of_first_group(harness)) == ["a", "b", "slow"]
    assert sorted(made) == ["a", "b", "slow", "slow"]


@pytest.mark.parametrize("can_save", [False, True])
def test_a_resume_restores_an_environment_or_starts_its_episode_over(make_harness, can_save):
    released = threading.Event()
    waiting = threading.Event()

    @as_tool
    def wait(text):
        waiting.set()
        return released.wait(PATIENCE)

    class Saving(new_counter_class()):
        def __getstate__(self):
            return {"count": self.count, "closed": 0}

        def __setstate__(self, state):
            vars(self).update(state)

    first = [call("bump", by=2), call("wait", text="") + call("bump", by=3), "Done."]
    harness = make_harness(
        lambda request_id: first if request_id == (0, 0) else ["Hi."],
        tools=[wait],
        environment_factory=Saving if can_save else new_counter_class(),
        rollout=IN_FLIGHT,
    )
    take_groups_until(harness, lambda group: waiting.is_set())
    save_and_restore(harness)
    kept_tokens = harness.scheduler.groups[0].responses[0].length
    assert (kept_tokens > 0) == can_save
    assert (harness.scheduler.counters.restarted_episodes == 0) == can_save
    released.set()
    response = response_of_first_group(harness)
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
    ("options", "message"),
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
def test_bad_input_is_refused_at_start_up(make_harness, options, message):
    with pytest.raises(RljaxError, match=message):
        make_harness([], **options)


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
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    assert tools.python("import math\nprint('a')\nmath.comb(5, 2)") == "a\n10"
    with pytest.raises(RuntimeError, match=r"(?s)before.*FileNotFoundError"):
        tools.python(f"print('before')\nprint(open({str(secret)!r}).read())")


def test_bisection_wins_the_guessing_game_and_stubbornness_does_not():
    for seed in range(40):
        game = tools.GuessTheNumber()
        assert "from 1 to 16" in game.reset(seed=seed)
        low = 1
        high = 16
        reply = ""
        while reply is not None:
            guess = (low + high) // 2
            reply = game.respond(f"After 99 thoughts: {guess}")
            if reply == "Higher.":
                low = guess + 1
            else:
                high = guess - 1
        assert game.get_reward() == 1
    game = tools.GuessTheNumber()
    game.reset(number=3)
    replies = [game.respond(text) for text in ("9", "none", "9" * 5000, "2", "9")]
    assert replies[0] == "Lower." and replies[3] == "Higher." and replies[4] is None
    assert game.get_reward() == 0
