"""`boundprop verify` and `boundprop attack`."""

import argparse
from typing import Any

import boundprop as bp
from boundprop.cli import options

ATTACKS = {"pgd": "PGD", "annealing": "Annealing"}
SPECS = ".toml or .vnnlib"


def register(commands: Any) -> None:
    summary = "prove a specification, or find where it breaks"
    parser = options.command(commands, "verify", summary, SPECS)
    options.add_timeout(parser, 30)
    options.add_outputs(parser)
    options.add_guarantee(parser)
    add = parser.add_argument_group("the method, which by default is chosen for you").add_argument
    add("--domain", choices=("interval", "forward", "deeppoly", "crown"), help="how to bound")
    add("--no-attack", action="store_true", help="look for no counterexample")
    add("--no-branch", action="store_true", help="take one bound, and split nothing")
    explained = "go on after a counterexample, and map each range to 1/N of its width"
    add("--survey", type=options.count, default=0, metavar="N", help=explained)
    parser.set_defaults(run=verify)

    parser = options.command(commands, "attack", "only look for counterexamples", SPECS)
    options.add_timeout(parser, 30)
    options.add_outputs(parser)
    parser.add_argument("--method", choices=ATTACKS, default="pgd", help="(default: pgd)")
    parser.set_defaults(run=attack)


def verify(args: argparse.Namespace) -> int:
    from boundprop.cli import session

    effort = {
        "timeout": args.timeout,
        "domain": args.domain,
        "attack": not args.no_attack,
        "branch": not args.no_branch and bp.Branch(survey=args.survey),
    }
    study, question = session.open_study(args), {"guarantee": args.guarantee}
    return session.exit_code(session.run_job(args, "verify", study, question, effort))


def attack(args: argparse.Namespace) -> int:
    from boundprop.cli import session

    effort = {"timeout": args.timeout, "method": getattr(bp, ATTACKS[args.method])()}
    return session.exit_code(session.run_job(args, "attack", session.open_study(args), {}, effort))
