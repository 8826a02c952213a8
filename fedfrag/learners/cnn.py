"""The default learner: a small convolutional net behind a fixed stem."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfrag.data.images import Images
from fedfrag.learners import profiles, stem
from fedfrag.learners.cnn_layout import NORM_EPSILON, NORM_GROUPS, Layout, layout_of
from fedfrag.learners.graph import Graph
from fedfrag.learners.learner import Job, Lesson, Outputs
from fedfrag.member import Arrays, Window
from fedfrag.study import Study

_UNSEEN_LOGIT = -60
_TYPES = {"classes": np.int16, "profiled": np.int16, "centres": np.uint8}


class Cnn:
    version = 1

    def fit(self, jobs: Sequence[Job]) -> list[tuple[Arrays, list[float]]]:
        return [self._fit(job) for job in jobs]

    def _fit(self, job: Job) -> tuple[Arrays, list[float]]:
        study, window = job.study, job.window
        # The head has rows only for the classes at hand, and with one class there is nothing to learn.
        classes, labels, counts = np.unique(job.images.labels, return_inverse=True, return_counts=True)
        arrays: Arrays = {}
        curve: list[float] = []
        if len(classes) > 1:
            state, curve = self.train(
                self.initial(study, window, len(classes), job.seed),
                replace(job, images=Images(job.images.pixels, labels)),
                Lesson(study.epochs, study.learning_rate),
            )
            state["offset"] += np.log1p(counts)  # put back the label mix that training left out
            arrays = self.finish(state, study, window)
        return arrays | {"classes": classes.astype(np.int16)} | profiles.fit(job.images, study, window), curve

    def initial(self, study: Study, window: Window, classes: int, seed: tuple[int, ...]) -> Arrays:
        rng = np.random.default_rng(seed)
        state = {}
        for name, shape in layout_of(study, window).shapes(classes, folded=False).items():
            if len(shape) > 1:
                bound = (0.1 if name == "head" else 1) / np.sqrt(np.prod(shape[1:]))
                state[name] = rng.uniform(-bound, bound, shape).astype(np.float32)
            else:
                state[name] = np.full(shape, name.startswith(("gain", "var")), np.float32)
        return state

    def train(self, state: Arrays, job: Job, lesson: Lesson) -> tuple[Arrays, list[float]]:
        from fedfrag.learners.cnn_module import CnnModule
        from fedfrag.learners.trainer import train

        return train(CnnModule(layout_of(job.study, job.window), job.study.channels, state), job, lesson)

    def finish(self, state: Arrays, study: Study, window: Window) -> Arrays:
        layout = layout_of(study, window)
        arrays = dict(state)
        for number in range(len(layout.blocks)):
            gain = arrays[f"gain{number}"] = np.abs(state[f"gain{number}"])
            if not layout.grouped:
                scale = gain / np.sqrt(state[f"var{number}"].clip(0) + NORM_EPSILON)
                arrays[f"conv{number}"] = state[f"conv{number}"] * scale[:, None, None, None]
                arrays[f"bias{number}"] = state[f"bias{number}"] - state[f"mean{number}"] * scale
        classes = len(state["offset"])
        kept = {name: arrays[name].astype(np.float32) for name in layout.shapes(classes, folded=True)}
        return kept | {"classes": np.arange(classes, dtype=np.int16)}

    def check(self, arrays: Arrays, study: Study, window: Window) -> None:
        seen = np.size(arrays.get("classes", ()))
        expected: dict[str, tuple[int, ...]] = {"classes": (max(1, seen),)}
        if seen > 1:
            expected |= layout_of(study, window).shapes(seen, folded=True)
        if "profiled" in arrays:
            expected |= profiles.shapes(max(1, arrays["profiled"].size), study, window)
        if odd := expected.keys() ^ arrays.keys():
            raise ValueError(f"these arrays are missing or unknown: {', '.join(sorted(odd))}")
        for name, shape in expected.items():
            kind = np.dtype(_TYPES.get(name, np.float32))
            if (arrays[name].shape, arrays[name].dtype) != (shape, kind):
                raise ValueError(f"{name} must be {kind} of shape {shape}")
        for name in {"classes", "profiled"} & arrays.keys():
            if not (np.diff([-1, *arrays[name], len(study.classes)]) > 0).all():
                raise ValueError(f"{name} must list classes of the study, in order")

    def add_to(self, graph: Graph, arrays: Arrays, study: Study, window: Window) -> Outputs:
        maps = stem.add_stem(graph, study.channels, window)
        has_net = "head" in arrays
        summary = profiles.add_summary(graph, maps, window) if "profiled" in arrays or not has_net else ""
        hidden = _add_blocks(graph, maps, layout_of(study, window), arrays) if has_net else ""
        rows = arrays["head"] if has_net else np.zeros((1, profiles.summary_size(study, window)))
        head = np.zeros((len(study.classes), rows.shape[1]), np.float32)
        offset = np.full(len(study.classes), _UNSEEN_LOGIT, np.float32)
        head[arrays["classes"]], offset[arrays["classes"]] = rows, arrays.get("offset", 0)
        scores = graph.add("Gemm", hidden or summary, head, offset, transB=1)
        projections = profiles.add_projections(graph, summary, arrays) if "profiled" in arrays else ""
        return Outputs(scores, hidden, rows.shape[1] * has_net, projections)


def _add_blocks(graph: Graph, maps: str, layout: Layout, arrays: Arrays) -> str:
    for number, block in enumerate(layout.blocks):
        weight, bias = arrays[f"conv{number}"], arrays[f"bias{number}"]
        inputs = [weight] if layout.grouped else [weight, bias]
        maps = graph.add("Conv", maps, *inputs, strides=[block.stride] * 2, pads=[block.padding] * 4)
        if block.pools:
            pool = "AveragePool" if layout.averages else "MaxPool"
            maps = graph.add(pool, maps, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
        if layout.grouped:
            gain = arrays[f"gain{number}"]
            maps = graph.add("GroupNormalization", maps, gain, bias, num_groups=NORM_GROUPS, epsilon=NORM_EPSILON)
        maps = graph.add("Relu", maps)
    if layout.averages:
        return graph.add("Flatten", graph.add("GlobalAveragePool", maps))
    return graph.add("Flatten", graph.add("Transpose", maps, perm=[0, 2, 3, 1]))


LEARNER = Cnn()
