"""Cross-entropy by torch's own op, for the tests of the two kernels that have one."""

import torch
import torch.nn.functional as F


def shaped(logits, scale=1.0, cap=None, **_):
    return scale * logits if cap is None else cap * torch.tanh(scale * logits / cap)


def cross_entropy(logits, labels, scale=1.0, cap=None, **options):
    loss = F.cross_entropy(shaped(logits, scale, cap).flatten(0, -2), labels.flatten().long(), **options)
    return loss.view(labels.shape) if options.get("reduction") == "none" else loss


def gradient_terms(logits, labels, upstream, *, ignore_index=-100, label_smoothing=0.0, reduction="mean", **options):
    """The sum of the sizes of the terms of each logit's gradient, which may cancel."""
    classes, counted = logits.shape[-1], labels != ignore_index
    is_label = labels[..., None] == torch.arange(classes, device=labels.device)
    terms = shaped(logits, **options).softmax(-1) + is_label + label_smoothing / classes
    factors = upstream * options.get("scale", 1.0) / (counted.sum() if reduction == "mean" else 1)
    return (terms * factors.abs()[..., None]).where(counted[..., None], 0)


def random_labels(shape, classes, device, ignored=0.25):
    """The first and the last class are among them."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, shape, generator=generator)
    labels[torch.rand(shape, generator=generator) < ignored] = -100
    labels.view(-1)[:1], labels.view(-1)[-1:] = 0, classes - 1
    return labels.to(device)
