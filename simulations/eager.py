"""The peer for prediction: a loop over the members as eager PyTorch modules, with batch norm already folded."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import fedfrag
from fedfrag.learners import stem
from fedfrag.learners.cnn_layout import layout_of
from fedfrag.learners.voter import Voter
from fedfrag.pool import rules


def holding(layer: nn.Module, weight: np.ndarray, bias: np.ndarray) -> nn.Module:
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer


class EagerMember(nn.Module):
    """For grey members that have seen every class."""

    def __init__(self, voter: Voter) -> None:
        super().__init__()
        arrays, self.window = voter.member.arrays, voter.member.manifest.window
        layout, (filters, biases) = layout_of(voter.study, self.window), stem.filters(1)
        self.stem, self.blocks = holding(nn.Conv2d(1, len(filters), 3, padding=1), filters, biases), nn.Sequential()
        for number, block in enumerate(layout.blocks):
            conv = nn.Conv2d(block.inputs, block.outputs, block.kernel, block.stride, block.padding)
            self.blocks.append(holding(conv, arrays[f"conv{number}"], arrays[f"bias{number}"]))
            self.blocks.extend([*[nn.MaxPool2d(2, ceil_mode=True)] * block.pools, nn.ReLU(inplace=True)])
        self.head = holding(nn.Linear(layout.features, len(arrays["offset"])), arrays["head"], arrays["offset"])

    def forward(self, images: Tensor) -> Tensor:
        below, right = (2 * stem.map_side(side) - side for side in self.window[2:])
        responses = self.stem(functional.pad(self.window.crop(images), (0, right, 0, below))).relu_()
        maps = self.blocks(functional.avg_pool2d(responses, 2).add_(stem.FLOOR).sqrt_())
        return self.head(maps.permute(0, 2, 3, 1).flatten(1)).log_softmax(dim=1)


class EagerPool:
    def __init__(self, pool: fedfrag.Pool, layout: torch.memory_format) -> None:
        self.jury = pool.vote.jury
        self.members = [EagerMember(voter).eval().to(memory_format=layout) for voter in self.jury.voters]

    @torch.inference_mode()
    def labels(self, pixels: np.ndarray) -> np.ndarray:
        images = torch.tensor(pixels).float()
        logits = torch.stack([member(images) for member in self.members]).numpy()
        unknown = np.full(logits.shape[1:], np.nan)
        return rules.pairwise(logits, self.jury.counts, self.jury.believed, unknown).argmax(axis=1)
