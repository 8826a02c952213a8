"""The sites' side of FedAvg and its kin: the members' learner and trainer, on whole images."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord
from pydantic import BaseModel, ConfigDict, Field

from fedfrag.data.images import Indexes, Pixels
from fedfrag.federation.site import Site
from fedfrag.learners.graph import Runner
from fedfrag.learners.learner import Job, Lesson, learner_named
from fedfrag.member import Arrays, Window
from fedfrag.study import Study


class LocalRecipe(BaseModel):
    """How a site trains in each round. It travels as the strategy's train config."""

    model_config = ConfigDict(frozen=True)

    learning_rate: float = Field(default=0.1, gt=0)
    decay: float = Field(default=0.3, gt=0, le=1)  # the share of the learning rate that is left after the last round
    epochs: int = Field(default=1, ge=1)
    balance: bool = False  # take the members' loss, which leaves out the site's label mix


def initial_state(study: Study) -> Arrays:
    return learner_named(study.learners[0]).initial(study, _whole(study), len(study.classes), (study.seed, 4))


def train_round(site: Site, study: Study, state: Arrays, config: ConfigRecord) -> Arrays:
    values = dict(config)
    recipe = LocalRecipe.model_validate(values)
    number, rounds = (int(str(values.get(key, 1))) for key in ("server-round", "rounds"))
    lesson = Lesson(
        recipe.epochs,
        recipe.learning_rate * recipe.decay ** ((number - 1) / rounds),
        "sgd",  # the members' optimizer makes sites drift further apart, and averages worse
        anneal=False,
        balance=recipe.balance,
        proximal=float(str(values.get("proximal-mu", 0))),
    )
    job = Job(study, site.training, _whole(study), (study.seed, 5, site.number, number), site.device)
    return learner_named(study.learners[0]).train(state, job, lesson)[0]


def runner(state: Arrays, study: Study) -> Runner:
    learner, window = learner_named(study.learners[0]), _whole(study)
    return Runner(learner.graph(learner.finish(state, study, window), study, window))


def answers(state: Arrays, study: Study, pixels: Pixels) -> Indexes:
    found: Indexes = runner(state, study)(pixels)["logits"].argmax(axis=1)
    return found


def to_record(state: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in state.items()})


def from_record(record: ArrayRecord) -> Arrays:
    # In order of name, since a message's own order is not kept; as float32, since some strategies widen.
    return {name: record[name].numpy().astype(np.float32) for name in sorted(record)}


def _whole(study: Study) -> Window:
    return Window(0, 0, *study.image_size)
