"""One upload from each of many clients, then the vote."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from fedfrag.data.named import SAMPLE
from fedfrag.errors import FedfragError, listing
from fedfrag.federation.meter import Bytes
from fedfrag.files import write_json
from fedfrag.pool import rules as builtin
from fedfrag.pool.rules import Rule
from fedfrag.pool.vote import Vote, resolve, several
from fedfrag.reports.overview import REPORTS
from fedfrag.reports.setup import Setup
from fedfrag.simulation import reporting
from fedfrag.simulation.resuming import open_study
from fedfrag.simulation.scenario import Scenario
from fedfrag.simulation.sites import Machine, Progress, deal
from fedfrag.study import FEWEST_IMAGES, Settings

_MOST_EVALUATED = 100  # members, unless asked: every site gets them all


@dataclass(frozen=True)
class Simulation:
    study: str  # the folder
    accuracy: float  # of `rule`
    rule: str
    rules: dict[str, float]
    members: int
    best_member: float
    worst_member: float
    bytes: Bytes  # of all that `accuracy` rests on
    evaluation_bytes: Bytes  # of the sites' evaluation
    calibrated: bool
    report: str  # the page
    seconds: float
    training_seconds: float
    voting_seconds: float
    trained_sites: int  # in this call; the others' members were in the folder already
    unjudged_classes: list[str]
    setup: Setup
    notes: tuple[str, ...]


def simulate(
    dataset: str | Path = SAMPLE,
    *,
    clients: int | None = None,
    split: str = "iid",
    window: str | None = None,
    learner: str | None = None,
    epochs: int | None = None,
    stack: bool = False,
    evaluate: bool | None = None,
    seed: int | None = None,
    group: str | None = None,
    rule: str | Rule | Sequence[str | Rule] = (),
    workers: int | None = None,
    cluster: str | None = None,
    device: str = "auto",
    study: str | Path | Settings | None = None,
    out: str | Path | None = None,
    progress: Progress | None = None,
) -> Simulation:
    """Train each client's member, pool them in the folder `out`, and score every rule on the test part.

    The arguments are the command's options. Calling it again resumes, and trains only what is missing.

    >>> result = fedfrag.simulate("fashion-mnist", clients=20, split="dirichlet:0.1")
    >>> result.accuracy, result.rules["soft"], result.bytes.up
    """
    started = time.perf_counter()
    machine = Machine.checked(workers, device, progress, cluster)
    extra = resolve(*several(rule))
    if builtin.STACKED in extra and not stack:
        raise FedfragError("The stacked vote needs one more exchange. Add --stack.")
    scenario = Scenario.read(
        dataset, clients, split, group, study, window=window, learners=learner, epochs=epochs, seed=seed
    )
    if scenario.study.epsilon:
        if stack or evaluate:
            raise FedfragError("Sums and scores are outside the privacy budget. Leave out --stack and --evaluate.")
        evaluate = False
    folder = Path(out).expanduser() if out else Path("studies", scenario.folder_name())
    store = open_study(scenario, folder)

    training_started, trained = time.perf_counter(), scenario.clients - len(store.costs("member"))
    with deal(scenario, machine) as sites:
        sites.fill(store)
        training_seconds = time.perf_counter() - training_started
        if not store.sites():
            raise FedfragError(f"All members were removed from {folder}. Choose another --out.")
        if stack:
            sites.stack(store)
        if len(store.lineup()) <= _MOST_EVALUATED if evaluate is None else evaluate:
            sites.evaluate(store)

    machine.progress("Voting", 0, 1)
    voting_started = time.perf_counter()
    default = builtin.STACKED if stack else builtin.DEFAULT
    pool, test = store.snapshot(), scenario.test
    vote = Vote(pool, store.study, machine.workers)
    tally = vote(test.pixels, resolve(*builtin.RULES, default) | extra)
    machine.progress("Voting", 1, 1)
    voting_seconds = time.perf_counter() - voting_started
    accuracies = {
        name: float(np.mean(found.argmax(axis=1) == test.labels)) for name, found in tally.probabilities.items()
    }
    members = (tally.members == test.labels).mean(axis=1)
    relied_on = "member", *["sums"] * stack, *["counts"] * bool(pool.benched)
    cost, evaluation = store.total_cost(*relied_on), store.total_cost("counts")
    notes = scenario.notes() + vote.notes
    if store.log_has("remove", "prune", "withdraw", "rollback", "add"):
        notes += ("`fedfrag pool` has changed this pool, and these figures are of its latest version.",)
    if unjudged := vote.unjudged(default):
        notes += (
            f"No site can tell these from most other classes, so the vote will rarely name them: {listing(unjudged)}.",
        )
    if pool.stack and not stack:
        notes += ("This study also has a stacked vote, which predict and evaluate use. --stack shows it.",)
    elif pool.stack and (unfitted := np.compress(pool.stack.stacker.counts == 0, store.study.classes).tolist()):
        notes += (
            f"No site has {FEWEST_IMAGES} images of these, so stacking leaves them as they were: {listing(unfitted)}.",
        )
    result = Simulation(
        study=str(folder),
        accuracy=accuracies[default],
        rule=default,
        rules=accuracies,
        members=len(members),
        best_member=float(members.max()),
        worst_member=float(members.min()),
        bytes=Bytes(cost.up, cost.down),
        evaluation_bytes=Bytes(evaluation.up, evaluation.down),
        calibrated=default in pool.calibrations,
        report=str(folder / REPORTS / reporting.REPORT),
        seconds=time.perf_counter() - started,
        training_seconds=training_seconds,
        voting_seconds=voting_seconds,
        trained_sites=trained,
        unjudged_classes=unjudged,
        setup=scenario.setup(),
        notes=notes,
    )
    write_json(folder / REPORTS / ("simulate-stacked.json" if stack else "simulate.json"), asdict(result))
    reporting.simulation(result, default, store, pool, test, tally.probabilities[default])
    return result
