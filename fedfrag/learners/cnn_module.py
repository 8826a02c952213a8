"""The `cnn` learner in torch, for training."""

import torch
from torch import Tensor
from torch.nn import functional

from fedfrag.learners import stem
from fedfrag.learners.cnn_layout import Layout
from fedfrag.learners.net import Net
from fedfrag.learners.plan import NORM_EPSILON, NORM_GROUPS, NORM_MOMENTUM
from fedfrag.member import Arrays


class CnnModule(Net):
    replayable = True

    def __init__(self, layout: Layout, channels: int, state: Arrays) -> None:
        super().__init__()
        self._layout = layout
        self.memorizes = not layout.averages
        for name, array in zip(("filters", "filter_biases"), stem.filters(channels), strict=True):
            self.register_buffer(name, torch.tensor(array), persistent=False)
        self.hold(state)

    def prepare(self, crops: Tensor) -> Tensor:
        below, right = (2 * stem.map_side(side) - side for side in crops.shape[2:])
        # NCHW with one channel counts as channels-last too, and torch would then pick the slow layout.
        pixels = functional.pad(crops.permute(0, 2, 3, 1), (0, 0, 0, right, 0, below)).float()
        responses = functional.conv2d(
            pixels.permute(0, 3, 1, 2),
            self.get_buffer("filters"),
            self.get_buffer("filter_biases"),
            padding=1,
        )
        # A convolution of each channel alone takes the mean of 2×2 far sooner than torch's pooling does.
        count = responses.shape[1]
        quarters, floors = responses.new_full((count, 1, 2, 2), 0.25), responses.new_full((count,), stem.FLOOR)
        return functional.conv2d(responses.relu_(), quarters, floors, stride=2, groups=count).sqrt_()

    def forward(self, maps: Tensor) -> Tensor:
        for number, block in enumerate(self._layout.blocks):
            weight, gain, bias = (getattr(self, f"{name}{number}") for name in ("conv", "gain", "bias"))
            maps = functional.conv2d(maps, weight, stride=block.stride, padding=block.padding)
            if block.pools:
                pool = functional.avg_pool2d if self._layout.averages else functional.max_pool2d
                maps = pool(maps, 2, ceil_mode=True)
            # A negative gain could not be folded into the convolution, across the pooling.
            if self._layout.grouped:
                maps = functional.group_norm(maps, NORM_GROUPS, gain.abs(), bias, NORM_EPSILON)
            else:
                mean, var = getattr(self, f"mean{number}"), getattr(self, f"var{number}")
                maps = functional.batch_norm(
                    maps, mean, var, gain.abs(), bias, self.training, NORM_MOMENTUM, NORM_EPSILON
                )
            maps = maps.relu_()
        places = maps.permute(0, 2, 3, 1)  # as they lie in memory, so that the gradients do too
        features = places.mean(dim=(1, 2)) if self._layout.averages else places.flatten(1)
        return functional.linear(features, self.head, self.offset)
