"""The user's module, as the trainer takes it."""

import torch
from torch import Tensor, nn

from fedfrag.learners.net import Net
from fedfrag.member import Arrays


class OwnModule(Net):
    memorizes = False
    normalizes_kernels = False
    layout = torch.contiguous_format  # users write `view`, which the other layout breaks

    def __init__(self, module: nn.Module, state: Arrays) -> None:
        super().__init__()
        self.module = module
        self.hold({"offset": state["offset"]})
        self.load_state_dict({name: torch.tensor(array) for name, array in state.items()}, strict=False)

    def adam_shares(self) -> list[float]:
        return [1 / 30 for _ in self.parameters()]

    def prepare(self, crops: Tensor) -> Tensor:
        return crops / 255

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.module(pixels.clone(memory_format=self.layout))
        return logits[:, : self.classes] + self.offset
