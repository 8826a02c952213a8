"""The one training loop, for members and for FedAvg alike."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedfrag.errors import FedfragError
from fedfrag.learners.learner import Job, Lesson
from fedfrag.learners.optimizers import OPTIMIZERS
from fedfrag.member import Arrays

_SMOOTHING = 0.1
_CACHE_BYTES = 2**28


class Net(torch.nn.Module):
    """`forward` takes what `prepare` gives."""

    classes: int

    def prepare(self, crops: Tensor) -> Tensor:
        """The part that has nothing to learn, from uint8 crops. It may run once for all epochs."""
        raise NotImplementedError


def train(net: Net, job: Job, lesson: Lesson) -> tuple[Arrays, list[float]]:
    """The net's state after the lesson, and its loss by epoch."""
    device = device_named(job.device)
    net.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    rng = np.random.default_rng([*job.seed, 1])
    # To balance, rare classes are drawn more often, by the root: in full, their few images would be overfitted.
    counts = np.bincount(job.images.labels, minlength=net.classes)
    weights = counts[job.images.labels] ** (-0.5 if lesson.balance else 0.0)
    batches = _batches(weights, job.study.batch_size, lesson.epochs, rng)
    mix = np.bincount(job.images.labels, weights / weights.sum(), net.classes)
    inputs = _inputs(net, job, lesson.epochs, device, rng)
    labels = torch.tensor(job.images.labels, device=device)
    parameters: list[Tensor] = list(net.parameters())
    start = [parameter.detach().clone() for parameter in parameters]
    step = OPTIMIZERS[lesson.optimizer](parameters, len(batches))
    criterion = _criterion(labels, torch.tensor(mix, dtype=torch.float32, device=device), lesson.balance)

    losses = []
    for number, rows in enumerate(torch.from_numpy(batches).to(device)):
        loss = criterion(net(inputs(rows)), rows)
        loss.backward()
        with torch.no_grad():
            if lesson.proximal:
                for parameter, origin in zip(parameters, start, strict=True):
                    assert parameter.grad is not None
                    parameter.grad.add_(parameter - origin, alpha=lesson.proximal)
            share = min(1, (number + 1) / (0.05 * len(batches)), (1 - number / len(batches)) / 0.8)
            step(lesson.learning_rate * (share if lesson.anneal else 1))
        for parameter in parameters:
            parameter.grad = None
        losses.append(loss.detach())
    state = {name: tensor.cpu().contiguous().numpy() for name, tensor in net.state_dict().items()}
    return state, torch.stack(losses).view(lesson.epochs, -1).mean(dim=1).tolist()


def device_named(name: str) -> torch.device:
    cuda = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    present = ["cuda"] * bool(cuda) + cuda + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name != "auto" and name not in present:
        raise FedfragError(f'There is no device "{name}" here. Use one of: auto, {", ".join(present)}.')
    return torch.device(present[0] if name == "auto" else name)


def _batches(weights: np.ndarray, most: int, epochs: int, rng: np.random.Generator) -> np.ndarray:
    """Rows for each step: (steps, size). Every batch is full and has two or more, as batch norm needs.

    In an epoch each image comes as often as its weight says, to within one.
    """
    steps = -(-len(weights) // most)
    draws = steps * max(2, -(-len(weights) // steps))
    ends = np.cumsum(weights)
    marks = (np.arange(draws) + rng.random((epochs, 1))) * (ends[-1] / draws)
    return rng.permuted(np.searchsorted(ends[:-1], marks), axis=1).reshape(epochs * steps, -1)


def _criterion(labels: Tensor, mix: Tensor, balance: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Cross-entropy, smoothed towards the batches' label mix.

    To balance, the mix is added to the logits, which leaves the net only the images to explain.
    """
    targets = (1 - _SMOOTHING) * torch.eye(len(mix), device=mix.device) + _SMOOTHING * mix
    offset = (mix + 1e-9).log() if balance else 0
    return lambda logits, rows: functional.cross_entropy(logits + offset, targets[labels[rows]])


def _inputs(
    net: Net, job: Job, epochs: int, device: torch.device, rng: np.random.Generator
) -> Callable[[Tensor], Tensor]:
    """A function from a batch's rows to the net's input. No pixel outside the window reaches it."""
    crops = torch.from_numpy(job.window.crop(job.images.pixels).transpose(0, 2, 3, 1).copy()).to(device)
    count, height, width, _ = crops.shape
    shift, flip = job.study.shift, job.study.flip

    def prepared(batch: Tensor) -> Tensor:
        return net.prepare(batch.permute(0, 3, 1, 2))

    def moved(rows: Tensor) -> Tensor:
        down, across = rng.integers(-shift, shift + 1, (2, len(rows), 1))
        ys = (np.arange(height) + down).clip(0, height - 1)
        xs = (np.arange(width) + across).clip(0, width - 1)
        xs = np.where(flip & (rng.random((len(rows), 1)) < 0.5), xs[:, ::-1], xs)
        places = torch.from_numpy(ys[:, :, None] * width + xs[:, None]).to(device)
        places += rows[:, None, None] * (height * width)
        return prepared(crops.flatten(0, 2).index_select(0, places.flatten()).view(*places.shape, -1))

    if flip:
        return moved
    # Images that can't be mirrored tend to be aligned, and their alignment is worth learning too.
    # So every other batch stays in place, and can be prepared once for all epochs.
    moves = cycle([False, shift > 0])
    one = prepared(crops[:1]).permute(0, 2, 3, 1)
    if epochs <= 2 or count * one.nbytes > _CACHE_BYTES:
        return lambda rows: moved(rows) if next(moves) else prepared(crops[rows])
    cache = one.new_empty((count, *one.shape[1:]))
    for source, target in zip(crops.split(64), cache.split(64), strict=True):
        target.copy_(prepared(source).permute(0, 2, 3, 1))
    return lambda rows: moved(rows) if next(moves) else cache.index_select(0, rows).permute(0, 3, 1, 2)
