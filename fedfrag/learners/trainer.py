"""The one training loop, for members and for FedAvg alike."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedfrag.learners import devices, feeding, optimizers
from fedfrag.learners.learner import Job, Lesson
from fedfrag.member import Arrays

_SMOOTHING = 0.1


class Net(torch.nn.Module):
    """`forward` takes what `prepare` gives."""

    classes: int
    memorizes: bool  # its head reads every place, and so learns a few images by heart unless it is restrained

    def prepare(self, crops: Tensor) -> Tensor:
        """The part that has nothing to learn, from crops of 0 to 255. It may run once for all epochs."""
        raise NotImplementedError


def train(net: Net, job: Job, lesson: Lesson) -> tuple[Arrays, list[float]]:
    """The net's state after the lesson, and its loss by epoch."""
    device = devices.device_named(job.device)
    with devices.own_lane(device):
        net.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        losses = _descend(net, job, lesson, device)
        state = {name: tensor.cpu().contiguous().numpy() for name, tensor in net.state_dict().items()}
        return state, losses.view(lesson.epochs, -1).mean(dim=1).tolist()


def _descend(net: Net, job: Job, lesson: Lesson, device: torch.device) -> Tensor:
    """Take all steps, and give their losses."""
    rng = np.random.default_rng([*job.seed, 1])
    # To balance, rare classes are drawn more often, by the root: in full, their few images would be overfitted.
    counts = np.bincount(job.images.labels, minlength=net.classes)
    weights = counts[job.images.labels] ** (-0.5 if lesson.balance and net.memorizes else 0.0)
    batches = torch.from_numpy(feeding.batches(weights, job.study.batch_size, lesson.epochs, rng)).to(device)
    mix = np.bincount(job.images.labels, weights / weights.sum(), net.classes)
    labels = torch.tensor(job.images.labels, device=device)
    criterion = _criterion(labels, torch.tensor(mix, dtype=torch.float32, device=device), lesson.balance)
    parameters: list[Tensor] = list(net.parameters())
    start = [parameter.detach().clone() for parameter in parameters]
    decay = min(1, (500 if net.memorizes else 10) / len(batches))  # a short run has few images, and needs the most
    update = optimizers.muon(parameters, decay) if lesson.optimizer == "muon" else optimizers.momentum_sgd(parameters)
    precision = torch.float64 if device.type == "cpu" else torch.float32  # as each device's optimizers take a rate
    rates = torch.tensor(_rates(lesson, len(batches)), dtype=precision, device=device)
    number, losses = torch.zeros(1, dtype=torch.long, device=device), torch.zeros(len(batches), device=device)

    def step(feed: feeding.Feed) -> None:
        rows = batches.index_select(0, number)[0]
        loss = criterion(net(feed(rows, number)), rows)
        loss.backward()
        with torch.no_grad():
            if lesson.proximal:
                for parameter, origin in zip(parameters, start, strict=True):
                    assert parameter.grad is not None
                    parameter.grad.add_(parameter - origin, alpha=lesson.proximal)
            update(rates.index_select(0, number)[0])
            losses.index_copy_(0, number, loss[None])
            number.add_(1)
        for parameter in parameters:
            parameter.grad = None

    feeds = feeding.feeds(net.prepare, job, batches, rng)
    devices.repeat([partial(step, feed) for feed in feeds], len(batches), device)
    return losses


def _rates(lesson: Lesson, steps: int) -> np.ndarray:
    """To anneal, the rate rises over the first twentieth of the steps, and falls over the last four fifths."""
    number = np.arange(steps)
    shares = np.minimum((number + 1) / (0.05 * steps), (1 - number / steps) / 0.8).clip(max=1)
    return lesson.learning_rate * (shares if lesson.anneal else np.ones(steps))


def _criterion(labels: Tensor, mix: Tensor, balance: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Cross-entropy, smoothed towards the batches' label mix.

    To balance, the mix is added to the logits, which leaves the net only the images to explain.
    """
    targets = (1 - _SMOOTHING) * torch.eye(len(mix), device=mix.device) + _SMOOTHING * mix
    offset = (mix + 1e-9).log() if balance else 0
    return lambda logits, rows: functional.cross_entropy(logits + offset, targets[labels[rows]])
