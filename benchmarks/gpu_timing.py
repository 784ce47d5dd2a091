"""How the GPU benchmarks measure, which is how `hub-kernels bench` does. Times are in milliseconds."""

from hub_kernels.bench.timing import Call, cold_ms, copy_bytes_per_ms, graph_ms, in_turns, peak_mib, wall_ms

__all__ = ["Call", "cold_ms", "copy_bytes_per_ms", "graph_ms", "in_turns", "peak_mib", "row", "wall_ms"]


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), flush=True)
