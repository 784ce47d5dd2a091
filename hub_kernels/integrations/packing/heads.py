"""Gets the marks of packing through the heads that keep them from their decoder."""

from functools import partial
from typing import Any

from transformers import PreTrainedModel

from ...packing import MARKS
from ..compat import types_whose_head_drops_keywords
from ..plans import Forward, Plan, plan_of


def recognise(model: PreTrainedModel) -> Plan | None:
    drops = model.config.model_type in types_whose_head_drops_keywords()
    return Plan("", _pass_marks) if drops and plan_of(model.base_model) else None


def _pass_marks(model: Any, stock: Forward, /, *args: Any, **kwargs: Any) -> Any:
    marks = {name: kwargs[name] for name in MARKS if name in kwargs}
    return stock(_WithMarks(model, marks) if marks else model, *args, **kwargs)


class _WithMarks:
    """Stands in for the model during one call."""

    def __init__(self, model: Any, marks: dict[str, Any]) -> None:
        self._model, self._name = model, model.base_model_prefix
        self._decoder = partial(getattr(model, self._name), **marks)

    def __getattr__(self, name: str) -> Any:
        return self._decoder if name == self._name else getattr(self._model, name)
