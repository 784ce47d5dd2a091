"""The Trainer that the examples share. It evaluates on held-out rows, and records what a resumed run must repeat."""

import math
from pathlib import Path
from typing import Any

import checkpoints
import torch
from sources import Row
from torch import Tensor
from transformers import Trainer

Sums = dict[str, Any]  # of each metric over a batch, and the "count" that they are to be divided by


class ExampleTrainer(Trainer):
    """A subclass says how a batch is scored."""

    model: Any
    settings: dict[str, Any]
    scores: tuple[tuple[int, dict[str, float]], ...] = ()  # of each evaluation, with its step

    def __init__(self, model: Any, args: Any, collate: Any, rows: list[Any], tokenizer: Any) -> None:
        """`rows` are those to train on, and then the held-out ones if there are any."""
        super().__init__(model, args, collate, rows[0], rows[1] if rows[1:] else None, tokenizer)

    def score(self, rows: list[Row]) -> Sums:
        raise NotImplementedError

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Each row or token counts once. The Trainer's own mean of batches' means depends on the size of a batch."""
        rows: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        size, ranks = self.args.per_device_eval_batch_size, self.args.world_size
        totals: dict[str, Tensor] = {}
        self.model.eval()
        with torch.no_grad(), self.accelerator.autocast():
            for start in range(0, len(rows), size * ranks):
                own = range(start, min(start + size * ranks, len(rows)))[self.args.process_index :: ranks]
                # A rank without rows scores one for nothing, since the others may wait for it in a sharded layer.
                for name, value in self.score([rows[index] for index in own or [0]]).items():
                    totals[name] = totals.get(name, 0) + torch.as_tensor(value).cpu().double() * bool(own)
        sums = self.accelerator.reduce(torch.stack([*totals.values()]).to(self.args.device), "sum")
        named = dict(zip(totals, sums, strict=True))
        count = named.pop("count")
        means = self.with_derived({name: (total / count).item() for name, total in named.items()})
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
        self.scores += ((self.state.global_step, metrics),)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def with_derived(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            checkpoints.write_record(self.folder(output_dir), self.settings, self.state.global_step)

    def folder(self, output_dir: str | None) -> Path:
        return Path(output_dir or str(self.args.output_dir))


class LanguageTrainer(ExampleTrainer):
    """Reports the loss of a token, and the perplexity."""

    def score(self, rows: list[Row]) -> Sums:
        inputs = self._prepare_inputs(self.data_collator(rows))
        if getattr(self.model.config.get_text_config(), "output_router_logits", False):
            inputs["output_router_logits"] = False  # The routers' own loss is no part of the perplexity.
        return self.loss_over(inputs, (inputs["labels"][:, 1:] != -100).sum())

    def loss_over(self, inputs: dict[str, Any], count: Tensor) -> Sums:
        return {"loss": torch.where(count > 0, self.model(**inputs).loss.double() * count, 0), "count": count}

    def with_derived(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}


def precisions(best: Tensor, positives: Tensor) -> Sums:
    """The share of each row's first 1, 3 and 5 labels in `best` that are among its `positives`."""
    hits = (best[:, :, None] == positives[:, None]).any(2)
    return {f"P@{k}": hits[:, :k].sum().double() / k for k in (1, 3, 5) if k <= best.shape[1]}
