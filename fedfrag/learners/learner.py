"""What a model family must offer, and the families by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Literal, NamedTuple, Protocol

from fedfrag.data.images import Images
from fedfrag.errors import FedfragError, suggestion
from fedfrag.learners.graph import Graph
from fedfrag.member import Arrays, Window
from fedfrag.study import Study

NAMES = ("cnn",)


@dataclass(frozen=True)
class Job:
    """One model to train."""

    study: Study
    images: Images
    window: Window
    seed: tuple[int, ...]
    device: str = "cpu"


@dataclass(frozen=True)
class Lesson:
    """How one stretch of gradient descent runs: all of a member's training, or a round of FedAvg."""

    epochs: int
    learning_rate: float
    optimizer: Literal["muon", "sgd"] = "muon"
    anneal: bool = True
    balance: bool = True  # learn as if the site's classes were equally common
    proximal: float = 0  # FedProx's pull towards the starting weights


class Outputs(NamedTuple):
    """A member's values in a graph. All are (images, any), and one that it lacks has no name."""

    scores: str  # logits for all of the study's classes
    hidden: str = ""  # what its last layer reads
    units: int = 0  # of `hidden`
    projections: str = ""  # onto its profiles


class Learner(Protocol):
    """Only `fit` and `train` may load torch: a server checks and serves members without it."""

    version: int

    def fit(self, jobs: Sequence[Job]) -> list[tuple[Arrays, list[float]]]:
        """For each job, a member's arrays and its loss by epoch."""

    def check(self, arrays: Arrays, study: Study, window: Window) -> None:
        """Raise ValueError unless `arrays` have the names, shapes and types of such a member."""

    def add_to(self, graph: Graph, arrays: Arrays, study: Study, window: Window) -> Outputs:
        """Add the nodes of a member, which start from `graph.crop(window)`."""

    # FedAvg trains one state over many rounds, through the three steps that `fit` takes once.

    def initial(self, study: Study, window: Window, classes: int, seed: tuple[int, ...]) -> Arrays:
        """An untrained state."""

    def train(self, state: Arrays, job: Job, lesson: Lesson) -> tuple[Arrays, list[float]]:
        """The state after `lesson`, and the loss by epoch."""

    def finish(self, state: Arrays, study: Study, window: Window) -> Arrays:
        """A state as a member's arrays."""


def learner_named(name: str) -> Learner:
    if name not in NAMES:
        raise FedfragError(f'There is no learner "{name}". {suggestion(name, NAMES, "learners")}')
    learner: Learner = import_module(f"fedfrag.learners.{name}").LEARNER
    return learner
