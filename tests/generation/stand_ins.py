"""Lets the CPU run all of generation's logic. Like a CUDA graph, a recording repeats ops and none of the Python."""

import types

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "is_nonzero")


class Recording(TorchDispatchMode):
    def __init__(self, work, device):
        super().__init__()
        self._calls, self._overwritten = [], []
        try:
            with self:
                self.result = work()
        finally:  # A capture runs nothing.
            for tensor, values in reversed(self._overwritten):
                tensor.data.copy_(values)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op._opname
        if op._opname in _WAITING or is_random:
            raise RuntimeError(f"{op} is not permitted while capturing")
        for parameter, given in zip(op._schema.arguments, args, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write:
                self._overwritten += [(one, one.clone()) for one in tree_leaves(given) if one is not None]
        results = op(*args, **kwargs or {})
        if not op.is_view:
            self._calls.append((op, *_addresses((args, kwargs or {}, results))))
        return results

    @torch.no_grad()
    def launch(self):
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, results in self._calls:
                for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def join(self):
        pass

    follow = join


def _addresses(values):
    """A graph goes on reading a weight's old memory after `weight.data = ...`."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda one: one.data, values)


def few_rows(launches):
    """The interface of gemm's module of that name, which only CUDA has. It notes how many layers share each launch."""

    def linears(x, layers):
        launches.append(len(layers))
        return [F.linear(x, *layer) for layer in layers]

    return types.SimpleNamespace(MOST_LAYERS=3, takes=lambda x, weight, bias: True, linears=linears)
