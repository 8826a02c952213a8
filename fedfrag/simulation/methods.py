"""The methods that `compare` runs, each on one seed's sites."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from flwr.serverapp.strategy import Strategy

from fedfrag.data.fragments import read_all
from fedfrag.data.images import Pixels
from fedfrag.data.windows import WHOLE
from fedfrag.errors import FedfragError, failure, suggestion
from fedfrag.federation import averaging
from fedfrag.federation.site import Site
from fedfrag.learners.panel import Panel
from fedfrag.learners.voter import Voter
from fedfrag.member import Member
from fedfrag.plugins import load_object, unused_name
from fedfrag.pool import rules
from fedfrag.pool.duels import Array
from fedfrag.pool.metrics import recalls
from fedfrag.pool.rules import Rule
from fedfrag.pool.store import Cost, Store
from fedfrag.pool.vote import Vote, resolve
from fedfrag.reports.comparison import Run
from fedfrag.simulation.resuming import memory_file, open_study, remembered
from fedfrag.simulation.rounds import Baselines, Rounds, run_rounds
from fedfrag.simulation.sites import Sites
from fedfrag.study import Study

MANY_ROUNDS = ("fedavg", "fedprox", "fedavg-compressed")
TUNED = (*MANY_ROUNDS, "fedavg-one-round")
NAMES = ("fedfrag", "fedfrag-stacked", *TUNED, "local-only", "uncropped", "centralized")

Given = str | Rule | Strategy | type[Strategy]
Chosen = dict[str, Rule | Strategy | None]  # by name; None for a method of ours
T = TypeVar("T")


def choose(given: list[Any]) -> Chosen:
    chosen: Chosen = {}
    for item in given:
        name = item if isinstance(item, str) else unused_name(item, [*chosen, *NAMES])
        if item in NAMES:
            chosen[name] = None
            continue
        if isinstance(item, str):
            if item.partition(":")[0] in rules.RULES:
                item = rules.rule_named(item)
            elif ":" in item:
                item = load_object(item)
            else:
                raise FedfragError(f'There is no method "{item}". {suggestion(item, NAMES, "methods")}')
        if isinstance(item, type) and issubclass(item, Strategy):
            try:
                item = item()
            except TypeError as error:
                raise FedfragError(f"{name} can't be made without arguments ({error}). Name an instance.") from error
        if not (isinstance(item, Strategy) or callable(item)):
            raise FedfragError(f"{name} is neither a rule nor a Flower strategy. Name a function, class or instance.")
        chosen[name] = item
    return chosen


class Contest:
    """One seed. Built-in methods' runs are kept in `folder`; the user's own are not, as their code may change."""

    def __init__(self, sites: Sites, folder: Path, chosen: Chosen, rounds: int) -> None:
        self._sites, self._folder, self._chosen, self._rounds = sites, folder, chosen, rounds
        self._study, self._test = sites.scenario.study, sites.scenario.test
        self._central_study = self._study.with_options(window=WHOLE, members_per_site=1, rounding=0)
        self._central: Future[tuple[bytes, Cost]] | None = None
        if "centralized" in chosen and not memory_file(folder, "centralized", None).exists():
            # One long job for one worker, so it starts first and the others train beside it.
            self._central = sites.executor.submit(None, _train_centrally, self._central_study, sites.machine.device)

    def run(self, name: str, settings: Baselines) -> Run:
        own = self._chosen[name]
        if isinstance(own, Strategy):
            try:
                fresh, label = copy.deepcopy(own), self._label(name)
                return self._averaged(run_rounds(self._sites, fresh, settings, self._rounds, self._test, label))
            except FedfragError:
                raise
            except Exception as error:
                raise FedfragError(f"The strategy {name} failed ({failure(error)}).") from error
        if own:
            return self._voted(self._pool("fedfrag"), {name: own})
        key = [self._rounds, settings.for_method(name)] if name in TUNED else None
        return Run(**remembered(self._folder, name, key, lambda: asdict(self._built_in(name, settings))))

    def _built_in(self, name: str, settings: Baselines) -> Run:
        match name:
            case "fedfrag" | "uncropped":
                return self._voted(self._pool(name), resolve(rules.DEFAULT))
            case "fedfrag-stacked":
                store = self._pool("fedfrag")
                self._sites.stack(store, self._label(name))
                return self._voted(store, resolve(rules.STACKED))
            case "local-only":
                return self._alone(self._pool("uncropped"))
            case "centralized":
                assert self._central
                self._sites.machine.progress(self._label(name), 0, 1)
                file, cost = self._central.result()
                voter = Voter(Member.from_bytes(file), self._central_study)
                opinions, microseconds = self._timed(Panel([voter]))
                return self._record(rules.choices(opinions.logits[:, 0], voter.class_counts), cost, 1, microseconds)
        return self._averaged(settings.run(name, self._sites, self._rounds, self._test, self._label(name)))

    def _pool(self, name: str) -> Store:
        scenario = self._sites.scenario
        store = open_study(scenario.with_study(window=WHOLE) if name == "uncropped" else scenario, self._folder / name)
        self._sites.fill(store, self._label(name))
        return store

    def _voted(self, store: Store, rule: dict[str, Rule | None]) -> Run:
        vote, stacked = (
            Vote(store.snapshot(), store.study, self._sites.machine.workers),
            rules.STACKED in rule,
        )
        tally, microseconds = self._timed(lambda pixels: vote(pixels, rule))
        [probabilities] = tally.probabilities.values()
        return self._record(
            probabilities.argmax(axis=1), store.total_cost("member", *["sums"] * stacked), 1 + stacked, microseconds
        )

    def _alone(self, store: Store) -> Run:
        """The mean over members that each answer alone, and send nothing."""
        vote = Vote(store.snapshot(), store.study, self._sites.machine.workers)
        tally, microseconds = self._timed(lambda pixels: vote(pixels, resolve("soft")))
        cost = Cost(cpu_seconds=store.total_cost("member").cpu_seconds / self._study.members_per_site)
        return self._record(tally.members, cost, 0, microseconds / len(tally.members))

    def _averaged(self, found: Rounds) -> Run:
        outputs, microseconds = self._timed(averaging.runner(found.state, self._study))
        return self._record(outputs["logits"].argmax(axis=1), found.cost, found.exchanges, microseconds, found.curve)

    def _timed(self, predict: Callable[[Pixels], T]) -> tuple[T, float]:
        """The answer for the test part, and the CPU microseconds an image once the model is loaded."""
        predict(self._test.pixels[:1])
        started = time.process_time()
        answer = predict(self._test.pixels)
        return answer, 1e6 * (time.process_time() - started) / len(self._test)

    def _record(
        self,
        answers: Array,
        cost: Cost,
        exchanges: int,
        microseconds: float,
        curve: list[tuple[int, float]] | None = None,
    ) -> Run:
        accuracy = float(np.mean(answers == self._test.labels))
        worst = float(np.mean([recalls(row, self._test.labels).min() for row in np.atleast_2d(answers)]))
        points = [list(point) for point in curve or [(cost.up + cost.down, accuracy)]]
        return Run(
            self._study.seed,
            accuracy,
            worst,
            cost.up,
            cost.down,
            exchanges,
            cost.cpu_seconds,
            microseconds,
            points,
        )

    def _label(self, name: str) -> str:
        return f"{name}, seed {self._study.seed}"


def _train_centrally(fragments: Path, study: Study, device: str) -> tuple[bytes, Cost]:
    """In a worker: one model on all sites' images. Its bytes are the raw pixels that would have to be gathered."""
    started, images = time.thread_time(), read_all(fragments, held=False)
    [file] = Site(0, images, images[np.arange(0)], device).train_members(study)
    return file, Cost(images.pixels.nbytes + len(images), 0, time.thread_time() - started)
