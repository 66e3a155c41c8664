"""The `rljax` command."""

import argparse
import json
import operator
import os
import sys
from collections.abc import Sequence

import rljax
from rljax import config, flags
from rljax.errors import RljaxError
from rljax.recipes import RECIPES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and options.command not in (_train, _evaluate, _serve):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        options.command(options, rest)
    except RljaxError as error:
        print(f"rljax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As when piped into `head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _train(options: argparse.Namespace, rest: list[str]) -> None:
    rljax.train(flags.parse(rest))


def _evaluate(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax.training import results

    values = flags.parse(rest, default=results.config_of(options.source))
    print(json.dumps(rljax.evaluate(options.source, values, step=options.step)))


def _serve(options: argparse.Namespace, rest: list[str]) -> None:
    from rljax import serving
    from rljax.training import results

    values = flags.parse(rest, default=results.config_of(options.source))
    serving.serve(options.source, values, options.step, options.host, options.port)


def _export(options: argparse.Namespace, rest: list[str]) -> None:
    step = rljax.export(options.run, options.destination, step=options.step)
    print(f"Exported step {step} to {options.destination}")


def _show_data(options: argparse.Namespace, rest: list[str]) -> None:
    for row in rljax.data.load(options.source):
        print(json.dumps(row, ensure_ascii=False))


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
        usage="rljax eval MODEL_OR_RUN [--step=N] [--config=...] [--config.FIELD=VALUE ...]",
    )
    evaluate.add_argument("source", metavar="MODEL_OR_RUN", help="a hub name or a folder")
    evaluate.add_argument("--step", type=int, help=step_help)
    evaluate.set_defaults(command=_evaluate)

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

    export = commands.add_parser("export", help="write a run's model for transformers")
    export.add_argument("run", help="the run's folder")
    export.add_argument("destination", help="a new folder")
    export.add_argument("--step", type=int, help=step_help)
    export.set_defaults(command=_export)

    data = commands.add_parser("data", help="inspect data").add_subparsers(required=True)
    show = data.add_parser("show", help="print the rows as they were understood, as JSON Lines")
    show.add_argument("source", help="a file or a built-in task")
    show.set_defaults(command=_show_data)
    return parser


def _fields_help() -> str:
    defaults = config.Config()
    lines = (
        f"  --config.{name}={operator.attrgetter(name)(defaults)}"
        for name in config.annotations_by_name()
    )
    return "fields, with the values of lite_ppo (see docs/config.md):\n" + "\n".join(lines)
