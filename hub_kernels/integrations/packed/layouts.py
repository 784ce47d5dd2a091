"""The table of the ways in which checkpoints store a packed weight."""

from typing import NamedTuple


class Layout(NamedTuple):
    """In the tensors' names, "{weight}" stands for the name of the 16-bit weight, and "{module}" for its module's.

    Attributes:
        method: the `quant_method` in config.json.
        shape: names a tensor with the size of the unpacked weight.
        block_bytes: if not 0, the codes have a last dimension of so many bytes.
    """

    method: str
    format: str
    codes: str
    scales: str
    global_scale: str = ""
    global_divides: bool = False
    shape: str = ""
    block_bytes: int = 0

    def names(self, weight: str) -> dict[str, str]:
        """Of the tensors that store this weight, by their roles."""
        roles = {role: getattr(self, role) for role in ("codes", "scales", "global_scale", "shape")}
        return {role: name.format(weight=weight, module=module_of(weight)) for role, name in roles.items() if name}


COMPRESSED_TENSORS = "compressed-tensors"
INT4 = Layout(COMPRESSED_TENSORS, "int4", "{weight}_packed", "{weight}_scale", shape="{weight}_shape")
LAYOUTS = (
    Layout("mxfp4", "mxfp4", "{weight}_blocks", "{weight}_scales", block_bytes=16),
    Layout("fp8", "fp8", "{weight}", "{weight}_scale_inv"),
    Layout("fp8", "fp8", "{weight}", "{module}.scale"),
    INT4,
    Layout(COMPRESSED_TENSORS, "nvfp4", "{weight}_packed", "{weight}_scale", "{weight}_global_scale", True),
    Layout(COMPRESSED_TENSORS, "mxfp4", "{weight}_packed", "{weight}_scale"),
    Layout(COMPRESSED_TENSORS, "fp8", "{weight}", "{weight}_scale"),
    Layout("modelopt", "nvfp4", "{weight}", "{weight}_scale", "{weight}_scale_2"),
    Layout("modelopt", "fp8", "{weight}", "{weight}_scale"),
)

# The ends of the names of what rounds activations and the cache, which we keep in 16 bits. They are only saved again.
UNUSED = (
    *(f"{what}_{scale}" for what in ("input", "output") for scale in ("scale", "global_scale", "zero_point")),
    *(f".{what}_{scale}" for what in "qkv" for scale in ("scale", "zero_point")),
    "activation_scale",
)


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
