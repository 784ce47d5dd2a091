"""Random selective scans, their results in float64, and how close a kernel must come."""

import dataclasses
import functools
import math

import torch

from hub_kernels import ops

from ..harness import reference_package
from . import mimo_oracle

OPTIONAL = ("trap", "omega", "z", "b_bias", "c_bias", "w_x", "w_z", "w_o", "skip", "norm_w")
PER_HEAD = OPTIONAL[3:]
PER_TOKEN = ("x", "b", "c", "dt", "log_decay", "trap", "omega", "z")
STATE = ops.MimoState._fields

# In 16 bits the CUDA scan rounds q, k, v, the masked scores, U and y. Each rounding has a root mean square of about
# 0.2 steps of the format, which makes 0.5 together. A gradient passes twice as many and the slopes of gate and norm,
# for about 1 step. Four times those is allowed. For float32, the step stands for the error of its long sums.
STEP = {dtype: torch.finfo(dtype).eps for dtype in (torch.bfloat16, torch.float16)}
STEP |= {torch.float32: 1e-5, torch.float64: 1e-11}
RESULT_STEPS, GRADIENT_STEPS = 2, 4


@functools.cache
def reference():
    """The kernel's package without its library."""
    return reference_package("ssm")


@dataclasses.dataclass
class Case:
    tensors: dict  # the inputs, and the parts of a carried state
    cotangents: dict  # of "y", and of "last.NAME" if the state is returned
    options: dict

    def replace(self, **tensors):
        return dataclasses.replace(self, tensors=self.tensors | tensors)

    def arguments(self):
        arguments = {name: tensor for name, tensor in self.tensors.items() if name not in STATE} | self.options
        if "state" in self.tensors:
            arguments["state"] = ops.MimoState(*map(self.tensors.get, STATE))
        return arguments

    def outputs(self, function=ops.mimo_scan):
        if not self.options.get("return_state"):
            return {"y": function(**self.arguments())}
        y, last = function(**self.arguments())
        return {"y": y} | {f"last.{name}": part for name, part in zip(STATE, last, strict=True)}

    def results(self, function=ops.mimo_scan):
        """The outputs, and each input's gradient under that input's name."""
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in self.tensors.items()}
        outputs = self.replace(**leaves).outputs(function)
        used = [name for name in self.cotangents if outputs[name].requires_grad]
        cotangents = [self.cotangents[name].to(outputs[name].dtype) for name in used]
        grads = torch.autograd.grad(
            [outputs[name] for name in used], list(leaves.values()), cotangents, materialize_grads=True
        )
        return {name: output.detach() for name, output in outputs.items()} | dict(zip(leaves, grads, strict=True))

    def widened(self):
        return self.replace(**{name: tensor.double() for name, tensor in self.tensors.items()})

    def expected(self):
        """By the oracle where its loop is quick, and else by the reference, which is tested against it."""
        x = self.tensors["x"]
        quick = x.shape[1] <= (100 if x.is_cpu else 8)
        return self.widened().results(mimo_oracle.mimo_scan if quick else reference().mimo_scan)

    def tokens(self, index):
        """The same case with some of its tokens, or with one and no axis for them."""
        return self.replace(**{name: self.tensors[name][:, index] for name in PER_TOKEN if name in self.tensors})


def usual_dtype(device):
    """The most exact one of the device's main kernels. Those for float32 on CUDA have a file of tests of their own."""
    return torch.float32 if device == "cpu" else torch.float16


def random_case(
    device,
    dtype=None,
    *,
    batch=2,
    length=70,
    heads=4,
    width=16,
    rank=2,
    groups=2,
    states=32,
    angles=8,
    present=OPTIONAL,
    carried=False,
    bounds=None,
    seed=0,
    **options,
):
    """The first head remembers the whole sequence, and the last a few tokens."""
    dtype = dtype or usual_dtype(device)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    generator = torch.Generator().manual_seed(seed)  # every device gets the same numbers

    def normal(*shape, std=1.0, mean=0.0, dtype=wide):
        return (torch.randn(shape, generator=generator).to(device) * std + mean).to(dtype)

    tokens, size = (batch, length, heads), states**-0.25
    rates = torch.logspace(-math.log10(2 * length + 2), -0.5, heads, device=device, dtype=wide)
    tensors = {
        "x": normal(*tokens, width, dtype=dtype),
        "b": normal(batch, length, rank, groups, states, std=size, dtype=dtype),
        "c": normal(batch, length, rank, groups, states, std=size, dtype=dtype),
        "dt": normal(*tokens, std=0.4).exp() * rates**0.3,
        "log_decay": -normal(*tokens, std=0.7).exp() * rates,
        "trap": normal(*tokens, dtype=dtype),
        "omega": normal(*tokens, angles, dtype=dtype),
        "z": normal(*tokens, width, dtype=dtype),
        "b_bias": normal(heads, rank, states, std=size / 2),
        "c_bias": normal(heads, rank, states, std=size / 2),
        "w_x": normal(heads, rank, width, std=rank**-0.5),
        "w_z": normal(heads, rank, width),
        "w_o": normal(heads, rank, width, std=rank**-0.5),
        "skip": normal(heads, std=0.2, mean=0.7),
        "norm_w": normal(heads, width, std=0.3, mean=1),
    }
    tensors = {name: tensor for name, tensor in tensors.items() if name in present or name not in OPTIONAL}
    cotangents = {"y": normal(*tokens, width, dtype=dtype)}
    if carried:
        shapes = [(heads, angles * ("omega" in present)), (heads, width, states), (rank, heads, states), (heads, width)]
        for name, shape, std in zip(STATE, shapes, (1, size, size, 1), strict=True):
            tensors[name], cotangents[f"last.{name}"] = normal(batch, *shape, std=std), normal(batch, *shape, std=std)
        tensors["phase"] %= 2 * math.pi
        options = {"return_state": True} | options
    if bounds is not None:
        options["cu_seqlens"] = torch.tensor(bounds, dtype=torch.int32, device=device)
    return Case(tensors, cotangents, options)


BOUNDS = {
    "three": (91, [0, 13, 83, 91]),
    "empty ones": (64, [0, 0, 40, 64, 64]),
    "unused end": (90, [0, 0, 40, 64, 64]),
    "single tokens": (20, [0, 1, 2, 16, 17, 19, 20]),
    "by row": (40, [[0, 16, 32, 40], [0, 7, 7, 7], [0, 0, 0, 0]]),
}


def packed_case(device, name, dtype=None, **options):
    length, bounds = BOUNDS[name]
    batch = len(bounds) if isinstance(bounds[0], list) else 1
    return random_case(device, dtype, batch=batch, length=length, bounds=bounds, carried=True, **options)


def without(*names):
    return tuple(name for name in OPTIONAL if name not in names)


def term_sizes(case, expected):
    """Some gradients are sums of terms that cancel, and their error is relative to the norm of those terms."""
    if "b" not in expected:
        return {}
    tensors = case.tensors
    through_state, through_x = (float((tensors[name] * expected[name]).norm()) for name in "bx")
    dt = float(tensors["dt"].mean())
    return {
        "dt": through_state / dt,
        "log_decay": through_state,
        "trap": through_state / 4,
        "omega": through_state * dt,
        "skip": through_x,
    }


def rounding_dtype(x):
    """TF32 has the precision of float16."""
    in_tf32 = x.is_cuda and x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float16 if in_tf32 else x.dtype


def assert_matches(case, results, expected, dtype=None):
    """Bounds the norm of each error, and also its largest element, so that one wrong token in thousands shows."""
    step, terms, faults = STEP[dtype or rounding_dtype(case.tensors["x"])], term_sizes(case, expected), []
    for name, got in results.items():
        truth = expected[name]
        assert got.shape == truth.shape, name
        if got.numel() == 0:
            continue
        error = got.double() - truth
        if name == "last.phase":  # is not rounded to 16 bits, and is compared on the circle
            worst = float(((error + math.pi) % math.tau - math.pi).abs().max())
            if not worst <= min(step, 1e-5) * (4 + case.tensors["x"].shape[1] ** 0.5):
                faults.append(f"{name}: off by {worst:.3g}")
            continue
        allowed, floor = GRADIENT_STEPS if name in case.tensors else RESULT_STEPS, terms.get(name, 0) + 1e-300
        sizes = torch.stack([error.norm(), truth.norm(), error.abs().max(), truth.abs().max()]).tolist()
        in_norm = sizes[0] / max(sizes[1], floor) / step
        at_worst = sizes[2] / max(sizes[3], floor / truth.numel() ** 0.5) / step
        if not (in_norm <= allowed and at_worst <= 2 * allowed):
            faults.append(f"{name}: {in_norm:.3g} steps in norm of {allowed}, {at_worst:.3g} at worst of {2 * allowed}")
    assert not faults, "; ".join(faults)


def check(case):
    """Compares the outputs and every gradient, and the outputs of a call that needs no gradient."""
    results, expected = case.results(), case.expected()
    assert_matches(case, results, expected)
    assert_matches(case, case.outputs(), expected)
    assert results["y"].dtype == case.tensors["x"].dtype
    assert results["y"].is_contiguous()
    return results


def decode(case, step=ops.mimo_step, state=None):
    """The outputs of a case, token by token. Without a state to update, it takes a copy of the case's."""
    state = state or [case.tensors[name].clone() if name in case.tensors else None for name in STATE]
    outputs = []
    for token in range(case.tensors["x"].shape[1]):
        arguments = case.tokens(token).arguments() | {"state": state}
        del arguments["return_state"]
        outputs.append(step(**arguments))
    last = {f"last.{name}": part for name, part in zip(STATE, state, strict=True) if part is not None}
    return {"y": torch.stack(outputs, 1)} | last


def native_calls(kernel, case):
    """Each op of the library, with arguments from a case that has every input."""
    native, given = kernel._ops.ops, case.tensors
    omega, dt, per_head = given["omega"], given["dt"], [given[name] for name in PER_HEAD]
    turning = (omega, dt, given["phase"], dt[..., 0] > 1)
    phases = native.mimo_phases(*turning)
    operands = (*map(given.get, "xzbc"), given["log_decay"], dt, dt)
    full = (*operands, *per_head, phases, True, 16, False)
    bare = (given["x"], None, *operands[2:], *[None] * 8, False, 16, False)
    checkpoints = native.mimo_scan(*full, None, False, True)[2]
    state = [given[name].clone() for name in STATE]
    return [
        (native.mimo_phases, turning),
        (native.mimo_phases_backward, (omega, dt, phases)),
        (native.mimo_scan, (*full, given["state"], True, True)),
        (native.mimo_scan, (*bare, None, False, False)),
        (native.mimo_scan_backward, (*full, checkpoints, case.cotangents["y"], given["state"], True)),
        (native.mimo_scan_backward, (*bare, checkpoints, case.cotangents["y"], None, False)),
        (native.mimo_step, (*(given[name][:, 0] for name in PER_TOKEN), *per_head, *state, True)),
        (native.mimo_trapezoid, (dt, given["trap"].float(), turning[-1])),
        (native.mimo_trapezoid_backward, (dt, given["trap"].float(), None, dt, given["log_decay"])),
    ]
