"""Gets the marks of packing through a `Mamba2ForCausalLM`, which in older releases keeps them from its backbone."""

from functools import partial
from typing import Any

from ...packing import MARKS


class WithPacking:
    """Stands in for the model during one call."""

    def __init__(self, model: Any, keywords: dict[str, Any]) -> None:
        self._model = model
        self.backbone = partial(model.backbone, **{name: keywords[name] for name in MARKS if name in keywords})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
