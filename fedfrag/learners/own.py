"""The user's own torch module as a learner."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fedfrag.errors import FedfragError, failure
from fedfrag.learners import registry
from fedfrag.learners.graph import Graph
from fedfrag.learners.learner import Form, Job, Lesson, NetLearner, Outputs, Trained
from fedfrag.learners.templates import Template, template
from fedfrag.member import MAX_WEIGHTS, Arrays, Window
from fedfrag.study import Study

if TYPE_CHECKING:
    from torch.nn import Module

PREFIX = "module."  # of its arrays' names


class Own(NetLearner):
    """The module always has outputs for all of the study's classes, and a site uses the first as many as it has."""

    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _factory(self) -> Any:
        return registry.factory(self._name)

    def _module(self, study: Study, window: Window, seed: tuple[int, ...] = (0,)) -> "Module":
        import torch

        from fedfrag.learners.trainer import seeded

        factory = self._factory
        try:
            with seeded(seed):
                module = factory(study.channels, window.height, window.width, len(study.classes))
            if not isinstance(module, torch.nn.Module):
                raise TypeError("it made no torch.nn.Module")
        except Exception as error:
            raise FedfragError(
                f"The learner {self._name} could not be made ({failure(error)}). "
                "It is called with channels, height, width and classes."
            ) from error
        return module

    def _template(self, study: Study, window: Window) -> Template:
        key, shape = f"{self._name} {len(study.classes)}", (study.channels, *window[2:])
        found = template(key, partial(self._module, study, window), shape)
        if found.shapes != [(len(study.classes),)]:
            raise ValueError(f"it must give logits of shape (images, {len(study.classes)})")
        if not 0 < sum(array.size for array in found.state.values()) <= MAX_WEIGHTS:
            raise ValueError(f"it must have from 1 to {MAX_WEIGHTS:,} weights")
        return found

    def forms(self, study: Study, window: Window, classes: int) -> Mapping[str, Form]:
        state = self._template(study, window).state
        return {PREFIX + name: Form(array.shape or (1,)) for name, array in state.items()} | {
            "offset": Form((classes,))
        }

    def initial(self, study: Study, window: Window, classes: int, seed: tuple[int, ...]) -> Arrays:
        state = self._module(study, window, seed).state_dict()
        floats = {PREFIX + name: own.numpy() for name, own in state.items() if own.is_floating_point()}
        return floats | {"offset": np.zeros(classes, np.float32)}

    def train(self, state: Arrays, job: Job, lesson: Lesson) -> Trained:
        from fedfrag.learners.own_module import OwnModule
        from fedfrag.learners.trainer import train

        try:
            return train(OwnModule(self._module(job.study, job.window, job.seed), state), job, lesson)
        except (RuntimeError, TypeError, ValueError) as error:
            raise FedfragError(f"The learner {self._name} failed in training ({failure(error)}).") from error

    def finish(self, state: Arrays, study: Study, window: Window) -> Arrays:
        return {
            name: state[name].reshape(form.shape)
            for name, form in self.forms(study, window, len(state["offset"])).items()
        }

    def add_model(self, graph: Graph, arrays: Arrays, study: Study, window: Window) -> Outputs:
        found, offset = self._template(study, window), arrays["offset"]
        weights = {name: arrays[PREFIX + name].reshape(own.shape) for name, own in found.state.items()}
        [logits] = found.add_to(graph, graph.add("Div", graph.crop(window), np.array(255, np.float32)), weights)
        return Outputs(graph.add("Add", graph.add("Gather", logits, np.arange(len(offset)), axis=1), offset))
