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
from tests.tools.scripted import PATIENCE, EpisodeHarness, as_tool, call, echo, results

BACKTRACKING = re.compile(r"(a+)+$")
MINUTES_TO_MATCH = "a" * 32 + "b"
PAGES = ("aaa", MINUTES_TO_MATCH)
LOGGER = logging.getLogger("tool")
GREETING = "Hello"


@pytest.fixture(scope="module")
def make_harness(tmp_path_factory):
    return functools.partial(
        EpisodeHarness, scripted.write_tokenizer(tmp_path_factory.mktemp("ours"))
    )


def play(make_harness, tool, texts, **options):
    """Returns the results of calling the tool with each text, in a turn of its own."""
    turns = [call(tool.__name__, text=text) for text in texts]
    return results(make_harness([*turns, "Done."], tools=[tool], **options).play())


def from_a_notebook(source):
    """Returns the function `tool` that this source defines, as if in a notebook's cell."""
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


def test_a_tool_that_holds_the_gil_times_out_and_the_next_call_works(make_harness):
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
    harness = make_harness(turns, tools=[search, match, calculate], episodes={"timeout": 1.0})
    start_time = time.monotonic()
    answers = results(harness.play())
    assert time.monotonic() - start_time < PATIENCE / 2
    assert answers[:3] == [str({"error": "TimeoutError: No answer in 1 s."})] * 3
    assert answers[3:] == ["['aaa']", "True", "3"]


def test_a_tool_in_a_worker_sees_current_values_and_keeps_its_files_and_output(
    make_harness, tmp_path, monkeypatch, capsys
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

    harness = make_harness(
        [call("greet", text="Ada"), "Done."], tools=[functools.partial(greet, mark=".")]
    )
    monkeypatch.chdir(tmp_path)
    first, process_id = results(harness.play())[0].rsplit(" ", 1)
    monkeypatch.setitem(globals(), "GREETING", "Bye")
    assert first == "Hello Ada." and results(harness.play())[0].startswith("Bye Ada.")
    assert (tmp_path / "visits").read_text() == "AdaAda"
    assert capsys.readouterr().out == "Saw Ada\n" * 2
    assert int(process_id) != os.getpid()
    harness.toolbox.executor.close_all()
    with pytest.raises(ProcessLookupError):
        os.kill(int(process_id), 0)


# Tools that count their calls, by where they keep the count.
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
def test_a_tool_with_state_keeps_it(make_harness, kind):
    tool = from_a_notebook(STATEFUL[kind])
    if kind == "a default":
        tool.__doc__ += "    seen: The texts so far."
        tool.__annotations__ = tool.__annotations__ | {"seen": list}
    assert play(make_harness, tool, ["next(n)"] * 2) == ["1", "2"]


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
def test_a_call_runs_once_and_its_changes_stay(
    make_harness, tmp_path, data, change, text, expected
):
    path = tmp_path / "calls"
    tool = from_a_notebook(
        f"import heapq\nDATA = {data}\ndef tool(text):\n"
        f" with open({str(path)!r}, 'a') as file: file.write('x')\n {change}"
    )
    assert play(make_harness, tool, [text] * 2) == ["None"] * 2
    assert path.read_text() == "xx"
    assert tool.__globals__["DATA"] == expected


def test_a_worker_logs_to_the_trainer_and_a_marked_tool_shares_its_process(make_harness, caplog):
    @as_tool
    def process(text):
        LOGGER.debug("Below the level.")
        logging.getLogger("tool").info("Called %s.", text, extra={"match": re.match("", "")})
        return os.getpid()

    caplog.set_level(logging.INFO, "tool")
    caplog.handler.setLevel(logging.NOTSET)
    assert int(*play(make_harness, process, ["once"])) != os.getpid()
    assert caplog.messages == ["Called once."]
    assert play(make_harness, in_process(process), [""]) == [str(os.getpid())]


@pytest.mark.parametrize("place", ["itself", "a task", "an environment"])
def test_a_coroutine_that_blocks_fails_alone(make_harness, place):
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
            if place == "a task":
                await asyncio.create_task(block())
            else:
                await block()
        async with asyncio.timeout(0.9), shared_lock:
            await blocked.wait()
            await asyncio.sleep(0.01)
        return text

    class Working:
        def reset(self): ...

        @as_tool
        async def work(self, text):
            return await work(text)

    def turns(request_id):
        first = "blocks" if request_id == (0, 0) else "meanwhile"
        return [call("work", text=first), call("work", text="later"), "Done."]

    options = {"environment_factory": Working} if place == "an environment" else {"tools": [work]}
    harness = make_harness(turns, episodes={"timeout": 1.0}, rollout={"group_size": 3}, **options)
    try:
        harness.play()
    finally:
        released.set()
    (error, later), *others = map(results, harness.group.responses)
    assert "No answer in 1 s" in error and later == "later"
    assert others == [["meanwhile", "later"]] * 2


def test_coroutines_that_block_briefly_do_not_use_up_each_others_time(make_harness):
    name = contextvars.ContextVar("name")

    @as_tool
    async def work(text):
        name.set(text)
        time.sleep(0.1)
        await asyncio.sleep(0)
        return name.get()

    texts = list("abcdefghijkl")  # Together they block for longer than the time-out.
    turn = "".join(call("work", text=text) for text in texts)
    assert (
        results(make_harness([turn, "Done."], tools=[work], episodes={"timeout": 1.0}).play())
        == texts
    )


def test_threads_that_coroutines_leave_behind_do_not_starve_later_calls(make_harness):
    released = threading.Event()

    @as_tool
    async def work(text):
        return await asyncio.to_thread(lambda: text == "quick" or released.wait(PATIENCE))

    # asyncio's default executor has at most 32 threads.
    turns = [call("work", text="hangs") * 33, call("work", text="quick"), "Done."]
    harness = make_harness(
        turns, tools=[work], episodes={"timeout": 1.0}, rollout={"max_new_tokens": 10**4}
    )
    try:
        assert results(harness.play())[-1] == "True"
    finally:
        released.set()


@in_process
@as_tool
def invert(text):
    return 1 / int(text)


def batches_until_stop(harness, message, max_batches=8):
    """Returns the batch in which the run stops with this message, or infinity if it goes on."""
    for batch in range(1, max_batches + 1):
        try:
            harness.play()
        except RljaxError as error:
            assert re.search(message, str(error)), error
            return batch
    return math.inf


class RespondRaises:
    def reset(self): ...

    def respond(self, text):
        raise ConnectionError("The server is down.")


class RespondEnds:
    def reset(self): ...

    def respond(self, text): ...


@pytest.mark.parametrize(
    ("turn", "options", "message", "batches"),
    [
        (call("invert", text="0"), {}, "invert gave.*ZeroDivisionError", 3),
        (call("invert", text="0"), {"environment_factory": RespondEnds}, "ZeroDivisionError", 3),
        (
            call("invert", text="1"),
            {"environment_factory": RespondRaises},
            "respond.*server is down",
            3,
        ),
        (call("inwert", text="1"), {}, "None could be made.*no tool 'inwert'", 6),
    ],
)
def test_a_run_whose_calls_all_keep_failing_stops(make_harness, turn, options, message, batches):
    harness = make_harness([turn, "Done."], tools=[invert], rollout={"group_size": 4}, **options)
    assert batches_until_stop(harness, message) == batches


def test_a_run_goes_on_while_some_calls_work_or_one_episode_fails(make_harness):
    def rarely_right(request_id):
        group, member = request_id
        succeeds = group % 3 == 2 and member == 0
        return [call("invert", text="1" if succeeds else "0"), "Done."]

    harness = make_harness(rarely_right, tools=[invert], rollout={"group_size": 8})
    assert batches_until_stop(harness, "") == math.inf
    harness = make_harness([call("invert", text="0") * 9, "Done."], tools=[invert])
    assert batches_until_stop(harness, "", max_batches=7) == math.inf


def test_a_tool_that_stops_answering_stops_the_run_within_the_batch(make_harness):
    released = threading.Event()

    @as_tool
    def wait(text):
        released.wait(PATIENCE)

    turns = [call("wait", text="") + call("echo", text="fine"), "Done."]
    rollout = {"prompts": 2, "group_size": 8}
    options = {"tools": [wait, in_process(echo)], "episodes": {"timeout": 0.2}, "rollout": rollout}
    try:
        make_harness(turns, **options).play()  # One prompt's calls may all hang.
        with pytest.raises(RljaxError, match="calls of 'wait' in a row timed out"):
            make_harness(turns, row_count=2, **options).play()
    finally:
        released.set()


def test_a_long_prompt_never_silently_shortens_an_episode(make_harness):
    lengths = []

    class Wordy:
        def reset(self):
            lengths.append(100 if lengths else 0)  # The trial reset at start-up adds nothing.
            return "x" * lengths[-1]

    options = {"environment_factory": Wordy, "rollout": {"max_new_tokens": 50}}
    assert not make_harness(["Brief."], **options).play().truncated
    lengths.clear()
    with pytest.raises(RljaxError, match=r"Set data\.max_prompt_tokens"):
        make_harness(["y" * 40], **options).play()
