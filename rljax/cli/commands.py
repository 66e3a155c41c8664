"""The `rljax` command."""

import argparse
import json
import operator
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

import rljax
from rljax.cli import flags
from rljax.config import validation
from rljax.config.conversion import annotations_by_name
from rljax.config.fields import Config
from rljax.config.recipes import RECIPES
from rljax.config.validation import validate
from rljax.data import sources
from rljax.data.rows import Columns
from rljax.errors import RljaxError, advice_for, printable

_TRIES_PER_PROMPT = 8


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and options.command in (_export, _report, _check):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        options.command(options, rest)
    except RljaxError as error:
        print(printable(f"rljax: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As when piped into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(printable(f"rljax: {error}. {advice_for(error)}".strip()), file=sys.stderr)
        return 1
    return 0


def _train(options: argparse.Namespace, rest: list[str]) -> None:
    rljax.train(flags.parse(rest))


def _evaluate(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.training.evaluation import evaluate_with

    config = validate(_config_for(options.source, rest))
    _warn_of_flags("eval", rest)
    print(json.dumps(evaluate_with(options.source, config, options.step, output=options.output)))


def _generate(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.cli import generate as chat

    prompts, rest = flags.apart(rest)
    if len(prompts) > 1:
        raise RljaxError("The prompt must be one argument. Put quotation marks around it.")
    values = _config_for(options.source, rest)
    _warn_of_flags("generate", rest)
    chat.generate(options.source, values, options.step, prompts[0] if prompts else None)


def _warn_of_flags(command: str, rest: list[str]) -> None:
    for warning in validation.unused_flag_warnings(command, flags.fields_in(rest)):
        print(printable(f"Warning: {warning}"), file=sys.stderr)


def _config_for(source: str, rest: list[str]) -> ConfigDict:
    """A run's own config, or another with its prompt settings. Flags change either."""
    from rljax.checkpoints import saved_config

    return flags.parse(
        rest, saved_config.config_of(source), lambda x: saved_config.prompted_as(x, source)
    )


def _serve(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.cli import serve as serving

    values = _config_for(options.source, rest)
    serving.serve(options.source, values, options.step, options.host, options.port)


def _plan(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.cli.plan import plan

    checked, wanted = validate(flags.parse(rest)), (options.accelerator, options.count)
    for part in plan(checked, *wanted, compiles=options.compile, hlo=options.hlo):
        print(part, flush=True)


def _check(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.cli.check import runner

    if not runner.run(options.output, options.only, options.seconds):
        advice = "post that file" if options.output else "run it with --output=FILE, and post that"
        raise RljaxError(f"A check has failed. To report it, {advice}.")


def _export(options: argparse.Namespace, rest: list[str]) -> None:
    step = rljax.export(
        options.run,
        options.destination,
        step=options.step,
        adapter=options.adapter,
        dtype=options.dtype,
    )
    print(f"Exported step {step} to {options.destination}")


def _report(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.training import report as page

    print(f"Wrote {page.write(options.runs, options.output)}")


def _show_data(options: argparse.Namespace, rest: list[str]) -> None:
    columns = Columns.of(
        validate(flags.parse(rest)).data, options.prompt_column, options.answer_column
    )
    loaded = sources.read(options.source, columns)
    doubts = [*loaded.warnings, *(f"A run would stop. {fault.message}" for fault in loaded.faults)]
    print(printable("\nWarning: ".join([loaded.summary, *doubts])), file=sys.stderr)
    escapes = "utf" not in (sys.stdout.encoding or "utf").lower()
    for row in loaded.rows:
        line = json.dumps(row, ensure_ascii=escapes, default=str)
        print(printable(line))


def _profile(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.cli import data as commands

    print(commands.profile(options.model, options.source, options.output, _curation_config(rest)))


def _clean(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.cli import data as commands

    chosen = {name: getattr(options, name) for name in ("solver", "voters", "max_answer_chars")}
    print(commands.clean(options.source, options.output, _curation_config(rest), **chosen))


def _curation_config(rest: list[str]) -> Config:
    values = flags.parse(rest, default=rljax.recipe("lite_ppo"))
    is_stated = any(word.startswith("--config.eval.samples") for word in rest)
    if not is_stated and values.eval.samples == Config.eval.samples:
        values.eval.samples = _TRIES_PER_PROMPT
    if values.eval.prompts:
        print("Warning: eval.prompts doesn't apply here. Every row is sampled.", file=sys.stderr)
        values.eval.prompts = 0
    return validate(values)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rljax", description=rljax.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    step_help = "a saved step (default: the last)"

    train = commands.add_parser(
        "train",
        help="train a model, or resume its run",
        usage="rljax train [--config=RECIPE_OR_FILE] [--config.FIELD=VALUE ...]",
        description=f"Recipes (default: quickstart): {', '.join(RECIPES)}",
        epilog=_fields_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    train.set_defaults(command=_train)

    evaluate = commands.add_parser(
        "eval",
        help="measure the accuracy of a model or a run",
        usage="rljax eval MODEL_OR_RUN [--step=N] [--output=FILE] [--config.FIELD=VALUE ...]",
    )
    evaluate.add_argument("source", metavar="MODEL_OR_RUN", help="a hub name or a folder")
    evaluate.add_argument("--step", type=int, help=step_help)
    evaluate.add_argument("--output", help="a new file, for every response with its scores")
    evaluate.set_defaults(command=_evaluate)

    generate = commands.add_parser(
        "generate",
        help="answer a prompt, or chat",
        usage="rljax generate MODEL_OR_RUN [PROMPT] [--step=N] [--config.FIELD=VALUE ...]",
        epilog="Without a prompt it chats. The fields of rollout set the sampling.",
    )
    generate.add_argument("source", metavar="MODEL_OR_RUN", help="a hub name or a folder")
    generate.add_argument("--step", type=int, help=step_help)
    generate.set_defaults(command=_generate)

    serve = commands.add_parser(
        "serve",
        help="run JetStream's gRPC server over a model or a run",
        epilog="It also takes --config.FIELD=VALUE, for the sampling settings and the limits.",
    )
    serve.add_argument("source", metavar="MODEL_OR_RUN", help="a hub name or a folder")
    serve.add_argument("--step", type=int, help=step_help)
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=9000, help="default: %(default)s; 0 picks one")
    serve.set_defaults(command=_serve)

    plan = commands.add_parser(
        "plan",
        help="estimate each device's memory, without the weights or the hardware",
        epilog="It also takes the --config flags of `rljax train`.",
    )
    plan.add_argument("--accelerator", help="such as t4, h100 or v5e-8 (default: those here)")
    plan.add_argument("--count", type=int, help="the number of devices, on all hosts (default: 1)")
    plan.add_argument(
        "--compile",
        action="store_true",
        help="also compile the run's programs for those GPUs, or lower them for those TPUs",
    )
    plan.add_argument("--hlo", type=Path, metavar="FOLDER", help="write the programs there")
    plan.set_defaults(command=_plan)

    check = commands.add_parser("check", help="check and time this host's GPUs or TPUs")
    check.add_argument("--output", type=Path, metavar="FILE", help="write the results as JSON")
    check.add_argument(
        "--only", action="append", default=[], metavar="NAME", help="run this check; repeatable"
    )
    check.add_argument(
        "--seconds",
        type=float,
        help="measure no speed after this long (default: 300, or no limit on a CPU)",
    )
    check.set_defaults(command=_check)

    export = commands.add_parser("export", help="write a run's model for transformers")
    export.add_argument("run", help="the run's folder")
    export.add_argument("destination", help="a new folder")
    export.add_argument("--step", type=int, help=step_help)
    export.add_argument("--adapter", action="store_true", help="only the adapters, for PEFT")
    export.add_argument("--dtype", default="float32", help="or bfloat16")
    export.set_defaults(command=_export)

    report = commands.add_parser("report", help="write one HTML page on a run, or on several")
    report.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    report.add_argument("--output", help="default: report.html in the first run's folder")
    report.set_defaults(command=_report)

    data = commands.add_parser("data", help="show, profile or clean data")
    _add_data_commands(data.add_subparsers(required=True, metavar="COMMAND"))
    return parser


def _add_data_commands(data: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    show = data.add_parser("show", help="print the rows as they were understood, as JSON Lines")
    show.epilog = "It also takes the --config.data.FIELD=VALUE flags that say how to read a file."
    show.add_argument("source", help="a file, a folder, a glob, a built-in task or a hub name")
    show.add_argument("--prompt-column", default="", help="in place of the usual names")
    show.add_argument("--answer-column", default="", help="in place of the usual names")
    show.set_defaults(command=_show_data)

    settings = (
        f"It also takes --config.FIELD=VALUE: eval.samples ({_TRIES_PER_PROMPT} here), rewards, "
        "rollout.max_new_tokens, judge.model and the rest."
    )
    profile = data.add_parser(
        "profile", help="add each prompt's pass rate and reference length", epilog=settings
    )
    profile.add_argument("model", metavar="MODEL_OR_RUN", help="a hub name or a folder")
    profile.set_defaults(command=_profile)

    clean = data.add_parser("clean", help="keep the short-answer questions", epilog=settings)
    clean.add_argument("--solver", metavar="MODEL", help="drop what it solves in every try")
    clean.add_argument(
        "--voter",
        action="append",
        default=[],
        dest="voters",
        metavar="MODEL[@URL]",
        help="give two or more: drop a row where they agree against the reference",
    )
    clean.add_argument("--max-answer-chars", type=int, default=50, help="default: %(default)s")
    clean.set_defaults(command=_clean)
    for command in (profile, clean):
        command.add_argument("source", help="the data, which is never changed")
        command.add_argument("output", type=Path, help="a new JSON Lines file")


def _fields_help() -> str:
    defaults = Config()
    lines = (
        f"  --config.{name}={operator.attrgetter(name)(defaults)}"
        for name in annotations_by_name()
        if name != "extra"
    )
    return "fields, with the values of lite_ppo (see docs/config.md):\n" + "\n".join(
        [*lines, "  --config.extra.NAME=VALUE, for settings of your own"]
    )
