"""One image's answer, with each member's part in it."""

from dataclasses import dataclass

import numpy as np

from fedfrag.data.images import Pixels
from fedfrag.pool import duels, rules
from fedfrag.pool.inputs import Prediction
from fedfrag.pool.vote import Vote
from fedfrag.reports.pictures import data_address


@dataclass(frozen=True)
class Ballot:
    id: str
    site: int
    name: str | None
    window: dict[str, int]
    label: str  # its own answer, with its label mix taken out
    probability: float
    able: bool  # to judge the pool's answer, having seen that class and another


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    image: str  # as the members see it, in a data: address
    ballots: list[Ballot]


def explain(vote: Vote, pixels: Pixels, prediction: Prediction, names: dict[int, str]) -> Explanation:
    logits, counts, classes = vote.panel(pixels).logits[0], vote.jury.counts, vote.study.classes
    beliefs = duels.softmax(logits - np.log1p(counts))
    able = rules.able(counts)[:, np.argmax(list(prediction.probabilities.values()))].tolist()
    ballots = []
    for (name, voter), belief, is_able in zip(vote.voters.items(), beliefs, able, strict=True):
        site, window = voter.member.manifest.site, voter.member.manifest.window._asdict()
        ballots.append(
            Ballot(name, site, names.get(site), window, classes[belief.argmax()], float(belief.max()), is_able)
        )
    return Explanation(prediction, data_address(pixels[0]), ballots)
