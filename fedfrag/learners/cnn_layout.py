"""The layers of the `cnn` learner. Its torch module and its ONNX graph are both built from them."""

import math
from dataclasses import dataclass

from fedfrag.learners import stem
from fedfrag.member import Window
from fedfrag.study import Study


@dataclass(frozen=True)
class Block:
    """Convolution, pooling, normalization and ReLU. Pooling comes early, to leave less for the rest."""

    inputs: int
    outputs: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    pools: bool = False


@dataclass(frozen=True)
class Layout:
    blocks: tuple[Block, ...]
    averages: bool  # pool by the mean and give the head the last map's mean; or by the maximum, and all of it
    features: int
    grouped: bool

    def shapes(self, classes: int, folded: bool) -> dict[str, tuple[int, ...]]:
        """A member's arrays if `folded`, or else those of a state in training."""
        vectors = ["gain", "bias"] if self.grouped else ["bias"] if folded else ["gain", "bias", "mean", "var"]
        shapes: dict[str, tuple[int, ...]] = {}
        for number, block in enumerate(self.blocks):
            shapes[f"conv{number}"] = (block.outputs, block.inputs, block.kernel, block.kernel)
            shapes |= {f"{vector}{number}": (block.outputs,) for vector in vectors}
        return shapes | {"head": (classes, self.features), "offset": (classes,)}


def layout_of(study: Study, window: Window) -> Layout:
    """Photographs, whose subjects may be anywhere, get a wider and deeper net that ignores place."""
    colour = study.channels == 3
    filters, width = len(stem.filters(study.channels)[0]), 64 if colour else 32
    blocks = [Block(filters, 48, stride=2), Block(48, width)] if colour else [Block(filters, width, 2, 2, padding=0)]
    sides = [stem.map_side(side) // 2 for side in window[2:]]
    while not blocks[-1].pools or max(sides) > 4:
        blocks.append(Block(blocks[-1].outputs, width, pools=True))
        sides = [-(-side // 2) for side in sides]
    padded = colour or min(sides) < 3
    blocks.append(Block(width, width, padding=int(padded)))
    features = width if colour else width * math.prod(side if padded else side - 2 for side in sides)
    return Layout(tuple(blocks), colour, features, study.normalization == "group")
