"""Your own net as a learner: fedfrag simulate --learner clients/my_learner.py:TinyNet"""

from torch import Tensor, nn


class TinyNet(nn.Module):
    def __init__(self, channels: int, height: int, width: int, classes: int) -> None:
        super().__init__()
        self.maps = nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Linear(16 * (height // 2) * (width // 2), classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.maps(pixels).flatten(1))
