"""What is about to leave a site, read from the very bytes that would be sent."""

from collections import Counter
from dataclasses import dataclass

import safetensors.numpy

from fedfrag.federation import wire
from fedfrag.federation.strategies import files_in
from fedfrag.member import Member
from fedfrag.study import A_FEW, FEWEST_IMAGES, Study


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    bytes: int  # as sent


@dataclass(frozen=True)
class Disclosure:
    what: str  # "members", "stack", "evaluate" or "fedavg"
    bytes: int
    tensors: list[Tensor]
    class_counts: dict[str, int]
    besides: str
    warnings: tuple[str, ...] = ()


def of_members(reply: bytes, study: Study) -> Disclosure:
    files = files_in(wire.decode(reply))
    members = [Member.from_bytes(file) for file in files]
    tensors = [
        Tensor(f"{member.manifest.slot}/{name}" if len(files) > 1 else name, member.arrays[name].shape, sent.nbytes)
        for member, file in zip(members, files, strict=True)
        for name, sent in sorted(safetensors.numpy.load(file).items())
    ]
    first = members[0].manifest
    score = "" if first.accuracy is None else ", accuracy on held-out images"
    besides = f"window, training settings, time of training, loss by epoch{score}"
    if first.epsilon:
        terms = f"epsilon = {first.epsilon:g}, delta = {first.delta:g}"
        besides = f"window, training settings, time of training. Weights and counts are noisy ({terms})"
    elif A_FEW in (first.class_counts or ()):
        besides += f". A count of {A_FEW} stands for any under {FEWEST_IMAGES}"
    counts = dict(zip(study.classes, first.counts(len(study.classes)), strict=True))
    return Disclosure("members", len(reply), tensors, counts, besides)


def of_sums(reply: bytes, study: Study) -> Disclosure:
    arrays = safetensors.numpy.load(files_in(wire.decode(reply))[0])
    counts = {
        study.classes[label]: int(count) for label, count in zip(arrays["classes"], arrays["counts"], strict=True)
    }
    tensors = [Tensor(name, array.shape, array.nbytes) for name, array in sorted(arrays.items())]
    return Disclosure("stack", len(reply), tensors, counts, "")


def of_counts(reply: bytes, study: Study) -> Disclosure:
    arrays = safetensors.numpy.load(files_in(wire.decode(reply))[0])
    counts: Counter[str] = Counter()
    for label, _, images in arrays["confusion"].tolist():
        counts[study.classes[label] if label >= 0 else "(rare classes together)"] += images
    tensors = [Tensor(name, array.shape, array.nbytes) for name, array in sorted(arrays.items())]
    few = (f"All counts are zero, as this site holds out fewer than {FEWEST_IMAGES} images.",) * (not counts)
    return Disclosure("evaluate", len(reply), tensors, dict(counts), "", few)


def of_round(reply: bytes, rounds: int) -> Disclosure:
    arrays = wire.decode(reply).content.array_records["arrays"]
    tensors = [Tensor(name, tuple(array.shape), len(array.data)) for name, array in sorted(arrays.items())]
    besides = f"the number of training images. The like goes in each of up to {rounds} rounds"
    return Disclosure("fedavg", len(reply), tensors, {}, besides)
