"""The public interface as plain statements, so that two versions can be compared as sets."""

import argparse
import inspect
from contextlib import suppress
from unittest import mock

import torch

import hybrid
from hybrid import ops
from hybrid.__main__ import main

REQUIRES = "requires "  # the one kind of statement that breaks callers by being added
_PROTOCOLS = ("__len__", "__iter__", "__getitem__")


def of_callable(function):
    facts = []
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            facts.append(f"takes {p.kind.description} arguments")
            continue
        if p.kind is not p.KEYWORD_ONLY:
            facts.append(f"takes {p.name} at position {position}")
        if p.kind is not p.POSITIONAL_ONLY:
            facts.append(f"takes {p.name} by keyword")
        required = p.default is p.empty
        facts.append(REQUIRES + p.name if required else f"{p.name} defaults to {p.default!r}")
    return facts


def _of_object(subject, instance, private=()):
    names = [name for name in dir(instance) if name[0] != "_" and name not in private]
    found = {subject: [f"has {name}" for name in (*names, *_PROTOCOLS) if hasattr(instance, name)]}
    for name in names:
        if inspect.ismethod(member := getattr(instance, name)):
            found[f"{subject}.{name}"] = of_callable(member)
    return found


def _of_parser(subject, parser):
    found = {subject: []}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= _of_parser(f"{subject} {name}", command)
            continue
        for flag in action.option_strings or [action.dest]:
            facts = [f"takes {flag} with nargs={action.nargs}"]
            facts += [f"takes {flag} {choice}" for choice in action.choices or ()]
            if action.required:
                facts.append(REQUIRES + flag)
            # These two defaults follow the machine and the list of choices.
            elif flag != "--jobs" and not (action.choices and action.default == action.choices):
                facts.append(f"{flag} defaults to {action.default!r}")
            found[subject] += facts
    return found


def _command_line_parser():
    parse = mock.create_autospec(argparse.ArgumentParser.parse_args, side_effect=SystemExit)
    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse), suppress(SystemExit):
        main()
    return parse.call_args.args[0]


def describe():
    """For each public function, object and command, what may be said of it."""
    found = {}
    for module in (hybrid, ops):
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                found[f"{module.__name__}.{name}"] = of_callable(member)
    register = hybrid.integrations.transformers.register
    found["hybrid.integrations.transformers.register"] = of_callable(register)

    x = torch.ones(32, 32)
    explanation = hybrid.explain(ops.gemm, x, x)
    found |= _of_object("QuantizedTensor(...)", ops.quantize(x, "nvfp4"))
    found |= _of_object("GemmConfig(...)", hybrid.GemmConfig())
    found |= _of_object("explain(...)", explanation)
    found |= _of_object("explain(...).steps[0]", explanation.steps[0], private=["problem"])
    return found | _of_parser("python -m hybrid", _command_line_parser())


def breaks(old, new):
    """Each difference that could stop a program written for `old` from working with `new`."""
    found = [f"{subject} is gone" for subject in old if subject not in new]
    for subject in old.keys() & new.keys():
        lost = (fact for fact in old[subject] if fact not in new[subject])
        added = (fact for fact in new[subject] if fact not in old[subject])
        found += [f"{subject} has lost: {fact}" for fact in lost if not fact.startswith(REQUIRES)]
        found += [f"{subject} now {fact}" for fact in added if fact.startswith(REQUIRES)]
    return sorted(found)
