"""The bad arguments that are particular to one op. test_arguments.py makes up those that any op can get."""

import math

import torch

from hub_kernels.ops import ClampedGate


def huge(axis, size):
    """Expands a tensor along one axis, at no cost in memory."""
    return lambda tensor: tensor.narrow(axis, 0, 1).expand(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])


def part(place, change):
    return lambda state: (*state[:place], change(state[place]), *state[place + 1 :])


def each(names, change):
    return dict.fromkeys(names.split(), change)


EXPERTS = [
    ({"up_proj": lambda x: x.mT}, ValueError, r"up_proj of shape \[8, 144, 136\], got \[8, 136, 144\].*weight.mT"),
    ({"up_proj": lambda x: x[:, :72]}, ValueError, "gated=False"),
    ({"up_proj": lambda x: x.float()}, TypeError, "up_proj in bfloat16, got torch.float32; cast it like hidden"),
    ({"top_k_index": lambda x: x.float()}, TypeError, "ids precede their weights"),
    (each("up_proj down_proj", lambda x: x[:0]), ValueError, "at least one expert"),
    (each("hidden top_k_index top_k_weights", huge(0, 2**28 + 1)), ValueError, "split the batch"),
    ({"activation": "swiglu"}, ValueError, "one of the activations .*silu.* got 'swiglu'"),
    ({"activation": None}, TypeError, "a name, a ClampedGate or a function, got NoneType"),
    ({"activation": ClampedGate(0.0)}, ValueError, "positive limit"),
    ({"activation": ClampedGate(math.nan)}, ValueError, "positive limit"),
    ({"activation": ClampedGate(7.0, math.inf)}, ValueError, "finite alpha"),
    ({"activation": ClampedGate(7.0), "gated": False}, ValueError, "needs gate and up columns"),
    ({"activation": (7.0, 1.0)}, TypeError, "a name, a ClampedGate or a function, got tuple"),
    ({"activation": torch.tanh}, ValueError, "combines gate and up itself"),
    ({"interleaved": True, "gated": False}, ValueError, "drop one of the two"),
]

PRODUCT = [
    ({"b": lambda b: b.T}, ValueError, "as `weight.T`"),
    ({"b": lambda b: b.half()}, TypeError, "got torch.bfloat16 and torch.float16"),
    ({"b": huge(1, 2**30 + 1)}, ValueError, "at most 1073741824"),
    ({"beta": 1.0}, ValueError, "expected an `out` for beta=1.0"),
    ({"out_dtype": torch.int32}, TypeError, "got torch.int32"),
    ({"alpha": torch.ones(())}, TypeError, "expected alpha as a number"),
]
PRODUCT_IN_PLACE = [
    ({"out": lambda out: out.bfloat16()}, TypeError, "out in float16 or float32, got torch.bfloat16"),
    ({"out": huge(0, 5003)}, ValueError, "got an expanded view"),
    ({"out_dtype": torch.float32}, TypeError, "expected out in out_dtype"),
    ({"a": lambda a: a.detach().requires_grad_()}, ValueError, "no gradient with `out`"),
]
LOSS = [
    ({"x": lambda x: x.float()}, TypeError, "cast or use autocast"),
    ({"weight": lambda weight: weight.T}, ValueError, "one row a label"),
    ({"positives": lambda ids: ids.to(torch.uint8)}, TypeError, "instead of giving a matrix of targets"),
    ({"positives": lambda ids: ids.to_sparse()}, TypeError, "expected positives as a dense tensor"),
    ({"bias": lambda bias: bias.bfloat16()}, TypeError, "expected bias in float16 or float32"),
    ({"reduction": "batchmean"}, ValueError, "got 'batchmean'"),
    ({"first_label": 1}, ValueError, "from first_label=1 on, among num_labels=5003"),
    ({"num_labels": 2**30 + 1}, ValueError, "up to 1073741824"),
    ({"chunk_size": 0}, ValueError, "expected a chunk_size from 1"),
    ({"chunk_size": 1.5}, TypeError, "expected chunk_size as an integer"),
]
UPDATE = [
    ({"weight": lambda weight: weight.T.contiguous().T}, ValueError, "expected a row-major weight"),
    ({"weight": huge(0, 5003)}, ValueError, "expected a row-major weight"),
    ({"bias": huge(0, 5003)}, ValueError, "expected a contiguous bias"),
    ({"reduction": "none"}, ValueError, "got 'none'"),
    ({"lr": -0.1}, ValueError, "expected a finite lr of at least 0"),
    ({"lr": math.nan}, ValueError, "expected a finite lr"),
    ({"weight_decay": None}, TypeError, "expected weight_decay as a number"),
    ({"seed": 2**63}, TypeError, "expected seed as a 64-bit integer"),
]

ATTENTION = [
    ({"v": lambda v: v.half()}, TypeError, "v in float32, got torch.float16; cast it like q"),
    (each("q k v", lambda x: x[..., :0]), ValueError, "head size of at least 1"),
    (each("q k v", huge(2, 262_145)), ValueError, "at most 262144 positions, got 262145"),
    ({"num_blocks": -1}, ValueError, "num_blocks of at least 0, got -1"),
    ({"num_blocks": 1.0}, TypeError, "num_blocks as an int, got float"),
    ({"first_n_blocks": torch.tensor(1)}, TypeError, "first_n_blocks as an int, got Tensor"),
    ({"diagonal_n_blocks": -3}, ValueError, "diagonal_n_blocks of at least 0"),
    ({"approx_mode": "dense"}, ValueError, "'full' or 'sparse', got 'dense'"),
]

SINKS = [
    (each("k v", lambda x: torch.cat([x, x[:, :1]], 1)), ValueError, "divides the 4 heads, got 3"),
    ({"window": 0}, ValueError, "window of at least 1, got 0; pass None"),
    ({"window": 4.0}, TypeError, "window as an int, got float"),
    ({"scale": torch.ones(())}, TypeError, "scale as a number"),
    ({"key_mask": torch.ones(2, 21)}, TypeError, r"mask.bool\(\)"),
    ({"max_seqlen": 20}, ValueError, "max_seqlen of at least 21, got 20"),
    ({"max_seqlen": 21, "cu_seqlens": None}, ValueError, "pass both or neither"),
    ({"q": lambda q: q[:, :, 1:]}, ValueError, "as many keys as queries"),
    (each("q k v", huge(2, 2**30)), ValueError, "split the batch"),
    *(
        ({"cu_seqlens": torch.tensor(bounds)}, ValueError, "rise from 0 to the batch's 42 tokens")
        for bounds in ([4, 42], [0, 5, 4, 42], [0, 21], [0, 43])
    ),
]

NORM = [
    ({"x": lambda x: x[0, 0, 0]}, ValueError, "at least one axis"),
    ({"weight": lambda weight: weight.double()}, TypeError, "at most 32 bits"),
    ({"eps": None}, TypeError, "eps as a number, got NoneType"),
]

RMS_NORM = [
    ({"x": lambda x: x[0, 0, 0]}, ValueError, "at least one axis"),
    ({"weight": lambda weight: weight[:64]}, ValueError, "as long as x's last axis"),
    ({"eps": None}, TypeError, "eps as a number, got NoneType"),
    ({"weight_offset": torch.ones(())}, TypeError, "weight_offset as a number, got Tensor"),
]
GATED_NORM = [
    *(({"groups": groups}, ValueError, "groups that divides the width 192") for groups in (0, 5, 3.0)),
    ({"gate_activation": "gelu"}, ValueError, "'silu' or 'sigmoid', got 'gelu'"),
]
ADDED_NORM = [
    ({"residual": None}, TypeError, "residual as a tensor .* got NoneType"),
    ({"scale": torch.ones(())}, TypeError, "scale as a number, got Tensor and Tensor"),
]
GATE = [
    ({"gate": lambda gate: gate[..., 1:], "up": None}, ValueError, "of an even size if it holds up too"),
    (each("gate up", lambda x: x[0, 0, 0]), ValueError, "with a last axis"),
    ({"up": lambda up: up.half()}, TypeError, "up in bfloat16, got torch.float16"),
    ({"activation": "swiglu"}, ValueError, "one of the activations .*silu.* got 'swiglu'; .*yourself"),
    ({"activation": torch.tanh}, TypeError, "a name or a ClampedGate, got builtin"),
    ({"activation": (7.0, 1.0)}, TypeError, "a name or a ClampedGate, got tuple"),
    ({"activation": ClampedGate(0.0)}, ValueError, "positive limit"),
]
ROPE = [
    ({"pairing": "half"}, ValueError, "a pairing among .* got 'half'"),
    *(({"head_axis": axis}, ValueError, "head_axis of 1 or 2") for axis in (0, -2, 1.0)),
    *(({"rotary_dim": size}, ValueError, "even rotary_dim from 2 to the head's 32") for size in (0, 15, 34, 16.0)),
    (each("cos sin", lambda table: table[..., :8]), ValueError, "give rotary_dim"),
    (each("cos sin", huge(0, 3)), ValueError, r"cos of shape \[2 or 1, 21, 32 or 16\]"),
    ({"k": lambda k: k.half()}, TypeError, "expected k in torch.bfloat16, got torch.float16"),
    ({"sin": lambda sin: sin.float()}, TypeError, "expected sin in torch.bfloat16, got torch.float32"),
    ({"eps": None}, ValueError, "expected eps and q with q_weight"),
    ({"k": None}, ValueError, "expected eps and k with k_weight"),
    ({"eps": "1e-6"}, TypeError, "eps as a number, got str"),
]
ROUTE = [
    *(({"top_k": count}, ValueError, "top_k from 1 to the 24 experts on offer") for count in (0, 25)),
    ({"top_k": 2.0}, TypeError, "as integers"),
    ({"group_top": 2.0}, TypeError, "as integers"),
    ({"scale": None}, TypeError, "scale as a number"),
    ({"score": "relu"}, ValueError, "a score among .* got 'relu'"),
    ({"dtype": torch.int32}, ValueError, "a floating dtype, got .* torch.int32"),
    ({"groups": 7}, ValueError, "groups that divides 64, got 3 of 7"),
    *(({"top_groups": count}, ValueError, f"got {count} of 8") for count in (0, 9)),
    ({"group_top": 3}, ValueError, "group_top of 1 or 2"),
    ({"groups": 64, "top_groups": 8}, ValueError, "at most a group's size"),
]
CROSS_ENTROPY = [
    ({"labels": lambda labels: labels.float()}, TypeError, "give the classes' ids"),
    ({"labels": lambda labels: labels[1:]}, ValueError, "one label for each token"),
    ({"labels": lambda labels: labels.abs() + 6000}, ValueError, "expected labels from 0 to"),
    ({"ignore_index": None}, TypeError, "ignore_index as a 64-bit integer"),
    ({"ignore_index": 2**63}, TypeError, "ignore_index as a 64-bit integer"),
    ({"reduction": "batchmean"}, ValueError, "got 'batchmean'"),
    *(({"label_smoothing": share}, ValueError, "label_smoothing from 0 to 1") for share in (-0.1, 1.1, math.nan)),
    ({"scale": math.inf}, ValueError, "a finite scale"),
    ({"scale": torch.ones(())}, TypeError, "scale as a number"),
    *(({"cap": cap}, ValueError, "a positive, finite cap or None") for cap in (0, -1.0, math.inf)),
]
HEAD = [
    ({"x": lambda x: x[0, 0]}, ValueError, "got a scalar"),
    ({"weight": lambda weight: weight.T}, ValueError, "as nn.Linear stores it"),
    ({"weight": lambda weight: weight.float()}, TypeError, "cast it like x, or use autocast"),
    ({"weight": lambda weight: weight[:0]}, ValueError, r"1 to 2\^30 classes"),
    *(({"chunk_size": size}, ValueError, "chunk_size as a positive integer") for size in (0, 1.5)),
]

SELECTIVE = [
    ({"dt": None}, TypeError, "expected dt as a tensor"),
    ({"omega": lambda omega: torch.cat([omega] * 3, -1)}, ValueError, "at most 16 angles for 32 states, got 24"),
    ({"z": None}, ValueError, "pass z or leave out w_z"),
    ({"pairing": "half"}, ValueError, "'split' or 'adjacent', got 'half'"),
    (each("b c", lambda x: torch.cat([x] * 3, -2)), ValueError, "divides the 4 heads, got 6"),
    (each("b c", lambda x: x[..., :0, :]), ValueError, "at least one head"),
    (each("b c b_bias c_bias", lambda x: x[..., :31]), ValueError, "even number of states"),
    ({"state": lambda state: state[1]}, TypeError, "make one with mimo_state"),
    ({"state": lambda state: state[:3]}, TypeError, "make one with mimo_state"),
    ({"state": part(0, lambda phase: None)}, TypeError, "expected state.phase as a tensor"),
    ({"state": part(3, lambda x_prev: None)}, TypeError, "expected state.x_prev as a tensor"),
]
PACKED = [
    ({"c": lambda c: c.bfloat16()}, TypeError, "expected c in float32, got torch.bfloat16; cast it like x"),
    ({"cu_seqlens": torch.tensor([0, 9])}, ValueError, "give each row its boundaries"),
    ({"cu_seqlens": lambda bounds: bounds[:, :0]}, ValueError, r"got \[2, 0\]"),
    *(
        ({"cu_seqlens": torch.tensor([bounds] * 2)}, ValueError, "rise from 0 to at most 21")
        for bounds in ([4, 9], [0, 5, 4], [0, 22])
    ),
]
STEP = [({"state": part(1, torch.Tensor.bfloat16)}, TypeError, "state.state in float32, .* updated in place")]

DELTA_RULE = [
    ({"v": lambda v: v.half()}, TypeError, "v in float32, got torch.float16; cast it like q"),
    ({"v": lambda v: v[:, :, :3]}, ValueError, "value heads that are a multiple of the key heads"),
    ({"v": lambda v: v.transpose(1, 2)}, ValueError, "put the heads after the tokens"),
    ({"state": lambda state: state[:1]}, ValueError, "give one for each sequence"),
    ({"scale": torch.ones(())}, TypeError, "expected scale as a number"),
    (each("q k v g beta", huge(0, 2)), ValueError, "pack all sequences into one row"),
    (each("q k v g beta", huge(1, 2**30 + 1)), ValueError, "split the batch"),
    *(
        ({"cu_seqlens": torch.tensor(bounds)}, ValueError, "rise from 0 to at most 21")
        for bounds in ([4, 5, 6, 9], [0, 5, 4, 9], [0, 1, 2, 22])
    ),
]
DELTA_STEP = [
    ({"state": lambda state: state.half()}, TypeError, "state in float32, .* updated in place"),
    ({"state": huge(0, 3)}, ValueError, "got an expanded one"),
    ({"state": None}, TypeError, "expected state as a tensor"),
]

# An op and the number of its example call: the changes to the arguments, as values or functions, and the error.
REFUSALS = {
    ("moe_experts", 0): EXPERTS,
    ("gemm", 0): PRODUCT,
    ("linear_bce", 3): LOSS,
    ("gemm", 5): PRODUCT_IN_PLACE,
    ("linear_bce_step", 6): LOSS + UPDATE,
    ("mra_attention", 0): ATTENTION,
    ("reduce_sum", 7): [({"A_num_block": 2**16, "B_num_block": 2**15}, ValueError, "at most 2147483647 pairs")],
    ("scatter", 8): [({"B_num_block": -1}, ValueError, "B_num_block of at least 0")],
    ("sink_attention", 2): SINKS,
    ("layer_norm", 0): NORM,
    ("rms_norm", 9): RMS_NORM + GATED_NORM,
    ("add_rms_norm", 10): RMS_NORM + ADDED_NORM,
    ("gated_activation", 11): GATE,
    ("rope", 13): ROPE,
    ("route", 16): ROUTE,
    ("cross_entropy", 17): [*CROSS_ENTROPY, ({"logits": lambda x: x[..., :0]}, ValueError, "at least one class")],
    ("linear_cross_entropy", 7): CROSS_ENTROPY + HEAD,
    ("mimo_scan", 1): SELECTIVE + PACKED,
    ("mimo_step", 2): SELECTIVE + STEP,
    ("gated_delta_rule", 1): DELTA_RULE,
    ("gated_delta_step", 2): DELTA_STEP,
}

# A native op, with its kernel if two share the name: the place of an argument, its change, and the message.
NATIVE_REFUSALS = {
    "experts": [(19, lambda activation: 99, "unknown activation 99")],
    "rms_norm": [(5, lambda groups: 0, "equal groups"), (6, lambda gating: 9, "a gate and one of the numbers")],
    "gated_activation": [(2, lambda activation: 99, "unknown activation 99")],
    "rope": [(4, lambda pairing: 3, "a pairing"), (5, lambda turned: 34, "even sizes"), (6, lambda axis: 3, "1 or 2")],
    "norm_rope": [(7, lambda turned: 30, "expected cos")],
    "rowwise.route": [(2, lambda top_k: 33, "at most 32 choices"), (6, lambda groups: 7, "equal groups")],
    "cross_entropy": [(0, lambda logits: logits[:0], "at least one element")],
    "head_loss": [(9, lambda chunk: 0, "at least 1 token")],
    "select": [(3, lambda count: -2, "at least 0")],
    "summarize": [(0, huge(3, 136), "head size of at most 128")],
    "softmax": [
        (0, lambda x: x[:0], "at least one element"),
        (0, lambda x: x.flatten()[:1].expand(2**30 + 1), r"2\^30"),
    ],
}
