"""The public names, signatures and options of whichever hub_kernels is on the path. As a script, it prints them."""

import inspect
import json

import typer

import hub_kernels
from hub_kernels import models, ops
from hub_kernels.cli import app
from hub_kernels.integrations.mra import mra_from_roberta

KERNELS = ("gemm", "moe", "mra", "rowwise", "ssm")


def public():
    found = {"integrations.mra.mra_from_roberta": mra_from_roberta, "ops.moe.ClampedGate": ops.moe.ClampedGate}
    packages = {"hub_kernels": hub_kernels, "ops": ops, "models": models}
    packages |= {name: hub_kernels.get_kernel(name, device="meta") for name in KERNELS}
    for prefix, package in packages.items():
        found |= {f"{prefix}.{name}": getattr(package, name) for name in package.__all__}
    found["loaded"] = type(hub_kernels.loaded()[0])
    return found


def parameters(function):
    """Name, kind and default of each. None for what cannot be called, or does not say."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[one.name, one.kind.name, None if one.default is one.empty else repr(one.default)] for one in listed]


def signatures(*, inherited):
    """Of each public name, and of each class's members: those that it defines, or with `inherited` all."""
    found = {}
    for name, value in public().items():
        found[name] = parameters(value)
        if inspect.isclass(value):
            for member in {*(dir(value) if inherited else vars(value)), *getattr(value, "__dataclass_fields__", ())}:
                if not member.startswith("_") or member == "__call__":
                    found[f"{name}.{member}"] = parameters(getattr(value, member, None))
    return found


def options():
    commands = typer.main.get_command(app).commands
    return {name: [word for one in command.params for word in one.opts] for name, command in commands.items()}


if __name__ == "__main__":
    print(json.dumps({"signatures": signatures(inherited=False), "options": options()}))
