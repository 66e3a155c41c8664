"""A call that hangs fails alone, and a tool keeps its side effects wherever it runs."""

import asyncio
import contextvars
import functools
import logging
import math
import os
import re
import threading
import time

import pytest

from rljax import RljaxError
from rljax.rewards import in_process
from tests.tools import scripted
from tests.tools.scripted import Stage, call, echo, results
from tests.tools.test_calls import PATIENCE, as_tool

BACKTRACKING = re.compile(r"(a+)+$")
MINUTES_TO_MATCH = "a" * 32 + "b"
PAGES = ("aaa", MINUTES_TO_MATCH)
LOGGER = logging.getLogger("tool")
GREETING = "Hello"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return functools.partial(Stage, scripted.write_tokenizer(tmp_path_factory.mktemp("ours")))


def play(stage, tool, texts, **options):
    """Returns the results of calling the tool with each text, in a turn of its own."""
    turns = [call(tool.__name__, text=text) for text in texts]
    return results(stage([*turns, "Done."], tools=[tool], **options).play())


def from_a_notebook(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return as_tool(names["tool"])


def matching(pattern):
    hits = []
    for page in PAGES:
        if re.match(pattern, page):
            hits.append(page)
    return hits


@as_tool
def search(text):
    print(text)
    LOGGER.info("Searching for %s", text)
    return matching(text)


def test_a_tool_that_holds_the_gil_times_out_and_the_next_call_works(stage):
    pattern = BACKTRACKING

    @as_tool
    async def match(text):
        await asyncio.sleep(0)
        return bool(pattern.match(text))

    calculate = from_a_notebook("import math\ndef tool(text): return eval(text) % 10")
    hanging = [
        call("search", text=BACKTRACKING.pattern),
        call("match", text=MINUTES_TO_MATCH),
        call("tool", text="9 ** 9 ** 8"),
    ]
    quick = [
        call("search", text="a+$"),
        call("match", text="a"),
        call("tool", text="math.isqrt(9)"),
    ]
    turns = ["".join(hanging), "".join(quick), "Done."]
    own = stage(turns, tools=[search, match, calculate], episodes={"timeout": 1.0})
    began = time.monotonic()
    answers = results(own.play())
    assert time.monotonic() - began < PATIENCE / 2
    assert answers == [str({"error": "TimeoutError: No answer in 1 s."})] * 3 + [
        "['aaa']",
        "True",
        "3",
    ]


def test_a_tool_in_a_worker_sees_current_values_and_keeps_its_files_and_output(
    stage, tmp_path, monkeypatch, capsys
):
    def greet(text: str, mark: str) -> str:
        """Greets.

        Args:
            text: Whom.
            mark: The punctuation.
        """
        with open("visits", "a") as file:
            file.write(text)
        print("Saw", text)
        return f"{GREETING} {text}{mark} {os.getpid()}"

    own = stage([call("greet", text="Ada"), "Done."], tools=[functools.partial(greet, mark=".")])
    monkeypatch.chdir(tmp_path)
    first, process = results(own.play())[0].rsplit(" ", 1)
    monkeypatch.setitem(globals(), "GREETING", "Bye")
    assert first == "Hello Ada." and results(own.play())[0].startswith("Bye Ada.")
    assert (tmp_path / "visits").read_text() == "AdaAda"
    assert capsys.readouterr().out == "Saw Ada\n" * 2
    assert int(process) != os.getpid()
    own.toolbox.caller.close_all()
    with pytest.raises(ProcessLookupError):
        os.kill(int(process), 0)


STATEFUL = {
    "a global": "n = 0\ndef tool(text):\n global n\n n += 1\n return n",
    "a closure": (
        "def make():\n n = 0\n def tool(text):\n  nonlocal n\n  n += 1\n  return n\n return tool\n"
        "tool = make()"
    ),
    "a list": "seen = []\ndef tool(text):\n seen.append(text)\n return len(seen)",
    "an item": "n = {'calls': 0}\ndef tool(text):\n n['calls'] += 1\n return n['calls']",
    "an inner list": "d = {'a': []}\ndef tool(text):\n d['a'].append(1)\n return len(d['a'])",
    "a default": "def tool(text, *, seen=[]):\n seen += [text]\n return len(seen)",
    "an attribute": "def tool(text):\n tool.n += 1\n return tool.n\ntool.n = 0",
    "a helper": "n = [0]\ndef bump():\n n[0] += 1\ndef tool(text):\n bump()\n return n[0]",
    "an iterator": "import itertools\nn = itertools.count(1)\ndef tool(text): return next(n)",
    "a bound method": "n = [2, 1].pop\ndef tool(text): return n()",
    "a class": "class C:\n seen = []\ndef tool(text):\n C.seen.append(1)\n return len(C.seen)",
    "eval": "import itertools\nn = itertools.count(1)\ndef tool(text): return eval(text)",
    "a namespace": (
        "names = {}\ndef tool(text):\n exec('n = globals().get(\"n\", 0) + 1', names)\n"
        " return names['n']"
    ),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_tool_with_state_keeps_it(stage, kind):
    tool = from_a_notebook(STATEFUL[kind])
    if kind == "a default":
        tool.__doc__ += "    seen: The texts so far."
        tool.__annotations__ = tool.__annotations__ | {"seen": list}
    assert play(stage, tool, ["next(n)"] * 2) == ["1", "2"]


@pytest.mark.parametrize(
    ("data", "change", "text", "expected"),
    [
        ("[{'n': 0}]", "for row in DATA: row['n'] += 1", "", [{"n": 2}]),
        ("(('a', [0]),)", "for _, row in DATA: row[0] += 1", "", (("a", [2]),)),
        ("[1, 2, 3]", "heapq.heappop(DATA)", "", [3]),
        ("bytearray(1)", "alias = DATA; alias[0] += 1", "", bytearray([2])),
        ("{'n': [0]}", "exec(text, {}, DATA)", "n[0] += 1", {"n": [2]}),
        ("[0]", "eval(text)", "DATA.append(1)", [0, 1, 1]),
        ("[0]; CODE = 'DATA.append(1)'", "eval(CODE)", "", [0, 1, 1]),
        ("0", "exec(text)", "global DATA; DATA += 1", 2),
    ],
)
def test_a_call_runs_once_and_its_changes_stay(stage, tmp_path, data, change, text, expected):
    path = tmp_path / "calls"
    tool = from_a_notebook(
        f"import heapq\nDATA = {data}\ndef tool(text):\n"
        f" with open({str(path)!r}, 'a') as file: file.write('x')\n {change}"
    )
    assert play(stage, tool, [text] * 2) == ["None"] * 2
    assert path.read_text() == "xx"
    assert tool.__globals__["DATA"] == expected


def test_a_worker_logs_to_the_trainer_and_a_marked_tool_shares_its_process(stage, caplog):
    @as_tool
    def process(text):
        LOGGER.debug("Below the level.")
        logging.getLogger("tool").info("Called %s.", text, extra={"match": re.match("", "")})
        return os.getpid()

    caplog.set_level(logging.INFO, "tool")
    caplog.handler.setLevel(logging.NOTSET)
    assert int(*play(stage, process, ["once"])) != os.getpid()
    assert caplog.messages == ["Called once."]
    assert play(stage, in_process(process), [""]) == [str(os.getpid())]


@pytest.mark.parametrize("place", ["itself", "a task", "an environment"])
def test_a_coroutine_that_blocks_fails_alone(stage, place):
    released = threading.Event()
    others_begun = asyncio.Barrier(3)  # It binds all the calls to one loop.
    blocked = asyncio.Event()
    shared_lock = asyncio.Lock()

    async def block():
        blocked.set()
        released.wait(PATIENCE)

    @as_tool
    async def work(text):
        if text != "later":
            await others_begun.wait()
        if text == "blocks":
            await asyncio.sleep(0.01)
            await (asyncio.create_task(block()) if place == "a task" else block())
        async with asyncio.timeout(0.9), shared_lock:
            await blocked.wait()
            await asyncio.sleep(0.01)
        return text

    class Working:
        def reset(self): ...

        @as_tool
        async def work(self, text):
            return await work(text)

    def turns(identity):
        first = "blocks" if identity == (0, 0) else "meanwhile"
        return [call("work", text=first), call("work", text="later"), "Done."]

    given = {"environment_factory": Working} if place == "an environment" else {"tools": [work]}
    own = stage(turns, episodes={"timeout": 1.0}, rollout={"group_size": 3}, **given)
    try:
        own.play()
    finally:
        released.set()
    (error, later), *others = map(results, own.group.responses)
    assert "No answer in 1 s" in error and later == "later"
    assert others == [["meanwhile", "later"]] * 2


def test_coroutines_that_block_briefly_do_not_use_up_each_others_time(stage):
    name = contextvars.ContextVar("name")

    @as_tool
    async def work(text):
        name.set(text)
        time.sleep(0.1)
        await asyncio.sleep(0)
        return name.get()

    texts = list("abcdefghijkl")
    turn = "".join(call("work", text=text) for text in texts)
    assert results(stage([turn, "Done."], tools=[work], episodes={"timeout": 1.0}).play()) == texts


def test_threads_that_coroutines_leave_behind_do_not_starve_later_calls(stage):
    released = threading.Event()

    @as_tool
    async def work(text):
        return await asyncio.to_thread(lambda: text == "quick" or released.wait(PATIENCE))

    turns = [call("work", text="hangs") * 33, call("work", text="quick"), "Done."]
    own = stage(turns, tools=[work], episodes={"timeout": 1.0}, rollout={"max_new_tokens": 10**4})
    try:
        assert results(own.play())[-1] == "True"
    finally:
        released.set()


@in_process
@as_tool
def invert(text):
    return 1 / int(text)


def batches_until_it_stops(own, message, most=8):
    for batch in range(1, most + 1):
        try:
            own.play()
        except RljaxError as error:
            assert re.search(message, str(error)), error
            return batch
    return math.inf


class Deaf:
    def reset(self): ...

    def respond(self, text):
        raise ConnectionError("The server is down.")


class Silent:
    def reset(self): ...

    def respond(self, text): ...


@pytest.mark.parametrize(
    ("turn", "given", "message", "batches"),
    [
        (call("invert", text="0"), {}, "invert gave.*ZeroDivisionError", 3),
        (call("invert", text="0"), {"environment_factory": Silent}, "ZeroDivisionError", 3),
        (call("invert", text="1"), {"environment_factory": Deaf}, "respond.*server is down", 3),
        (call("inwert", text="1"), {}, "None could be made.*no tool 'inwert'", 6),
    ],
)
def test_a_run_whose_calls_all_keep_failing_stops(stage, turn, given, message, batches):
    own = stage([turn, "Done."], tools=[invert], rollout={"group_size": 4}, **given)
    assert batches_until_it_stops(own, message) == batches


def test_a_run_goes_on_while_some_calls_work_or_one_episode_fails(stage):
    def rarely_right(identity):
        group, member = identity
        return [call("invert", text=str(int(group % 3 == 2 and member == 0))), "Done."]

    own = stage(rarely_right, tools=[invert], rollout={"group_size": 8})
    assert batches_until_it_stops(own, "") == math.inf
    own = stage([call("invert", text="0") * 9, "Done."], tools=[invert])
    assert batches_until_it_stops(own, "", most=7) == math.inf


def test_a_tool_that_stops_answering_stops_the_run_within_the_batch(stage):
    released = threading.Event()

    @as_tool
    def wait(text):
        released.wait(PATIENCE)

    turns = [call("wait", text="") + call("echo", text="fine"), "Done."]
    rollout = {"prompts": 2, "group_size": 8}
    options = {"tools": [wait, in_process(echo)], "episodes": {"timeout": 0.2}, "rollout": rollout}
    try:
        stage(turns, **options).play()  # One prompt's calls may all hang.
        with pytest.raises(RljaxError, match="calls of 'wait' in a row timed out"):
            stage(turns, row_count=2, **options).play()
    finally:
        released.set()


def test_a_long_prompt_never_silently_shortens_an_episode(stage):
    lengths = []

    class Wordy:
        def reset(self):
            lengths.append(100 if lengths else 0)
            return "x" * lengths[-1]

    options = {"environment_factory": Wordy, "rollout": {"max_new_tokens": 50}}
    assert not stage(["Brief."], **options).play().truncated
    lengths.clear()
    with pytest.raises(RljaxError, match=r"Set data\.max_prompt_tokens"):
        stage(["y" * 40], **options).play()
