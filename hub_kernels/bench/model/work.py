"""The work of each job: the call that is timed, and the results that the two sides are compared by."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from .jobs import Job
from .lora import checkpointed, with_lora

# By name, rows on the CPU: the logits of each position, or a sample of each layer's gradient.
Results = dict[str, list[Tensor]]

_COMPARED_POSITIONS, _COMPARED_STEPS, _COMPARED_ENTRIES = 64, 12, 2**16
_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.95}


class Work(Protocol):
    model: Any

    def run(self, job: Job) -> None:
        """Leaves nothing behind. The job may ask for fewer new tokens than the one that the work was made for."""

    def results(self) -> Results: ...


@contextmanager
def prepared(model: Any, job: Job) -> Iterator[Work]:
    """The model is as before afterwards."""
    with ExitStack() as stack:
        stack.callback(model.eval)
        if "lora" in job.name:
            model = stack.enter_context(with_lora(model, experts=job.name != "lora-attention"))
            if job.trains:
                stack.enter_context(checkpointed(model.get_base_model()))
        yield (Training if job.trains else Generation if job.generates else Prefill)(model.train(job.trains), job)


def _random_tokens(model: Any, *shape: int) -> Tensor:
    words = model.config.get_text_config().vocab_size
    return torch.randint(words, shape, generator=torch.Generator().manual_seed(shape[-1])).to(model.device)


def _rows(logits: Tensor) -> Results:
    return {"logits": list(logits.flatten(0, 1).cpu())}


class Prefill:
    def __init__(self, model: Any, job: Job) -> None:
        self.model, self.tokens = model, _random_tokens(model, job.batch, job.length)

    @torch.no_grad()
    def run(self, job: Job) -> None:
        self.model(input_ids=self.tokens, logits_to_keep=1)

    @torch.no_grad()
    def results(self) -> Results:
        logits = self.model(input_ids=self.tokens, logits_to_keep=_COMPARED_POSITIONS).logits
        return _rows(logits[:, -_COMPARED_POSITIONS:])


class Generation:
    """Greedy, or for `sample` with sampling and left-padded prompts, from a quarter of the length to all of it."""

    def __init__(self, model: Any, job: Job) -> None:
        self.model, self.prompt = model, _random_tokens(model, job.batch, job.length)
        self.continuation = _random_tokens(model, job.batch, min(job.new_tokens, _COMPARED_STEPS))
        samples = job.name == "sample"
        padding = torch.linspace(0, 0.75 * job.length * samples, job.batch).long()
        self.mask = (torch.arange(job.length) >= padding[:, None]).long().to(model.device)
        self.choice = _SAMPLING if samples else {"do_sample": False}

    def run(self, job: Job) -> None:
        made = self._generate(job.new_tokens, return_dict_in_generate=False, **self.choice).shape[1] - job.length
        if made != job.new_tokens:
            raise RuntimeError(f"expected {job.new_tokens} new tokens, got {made}")

    def results(self) -> Results:
        """Both sides are made to pick the same tokens, or one near tie would part them for good."""

        def force(tokens: Tensor, scores: Tensor) -> Tensor:
            step = tokens.shape[1] - self.prompt.shape[1]
            return torch.full_like(scores, -torch.inf).scatter_(1, self.continuation[:, step, None], 0.0)

        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return _rows(
            torch.stack(self._generate(self.continuation.shape[1], logits_processor=[force], **options).logits)
        )

    @torch.no_grad()
    def _generate(self, count: int, **options: Any) -> Any:
        inputs = {"input_ids": self.prompt, "attention_mask": self.mask}
        return self.model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, num_beams=1, **options)


class Training:
    """The forward and backward passes, without an optimizer."""

    def __init__(self, model: Any, job: Job) -> None:
        self.model, self.tokens = model, _random_tokens(model, job.batch, job.length)

    def run(self, job: Job) -> None:
        with self._gradients():
            pass

    def results(self) -> Results:
        """The loss alone would tell nothing: with random weights, it is near the same whatever the layers compute."""
        torch.manual_seed(0)  # for dropout
        results = defaultdict(list)
        with self._gradients() as loss:
            results["loss"].append(loss.cpu())
            for name, weight in self.model.named_parameters():
                if weight.requires_grad:
                    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                    kind = re.sub(r"^(.*?\.\d+\.|base_model\.model\.)|\.default\b", "", name)
                    sample = gradient.flatten()[:: weight.numel() // _COMPARED_ENTRIES | 1]
                    results[f"gradients of {kind}"].append(sample.to("cpu", copy=True))
        return results

    @contextmanager
    def _gradients(self) -> Iterator[Tensor]:
        try:
            loss = self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss
            loss.backward()
            yield loss.detach()
        finally:
            self.model.zero_grad()
