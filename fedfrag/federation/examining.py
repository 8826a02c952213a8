"""A version of the pool as a request carries it to the sites, which score it on their held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Self

import numpy as np
from flwr.app import ConfigRecord
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError

from fedfrag.data.images import Images
from fedfrag.errors import FedfragError
from fedfrag.learners.voter import Voter
from fedfrag.member import Member, member_id
from fedfrag.pool.committee import MAX_MEMBERS, MAX_WIDTH, UNUSED
from fedfrag.pool.counts import FEWEST_A_ROW, Counts, scored_part
from fedfrag.pool.stacking import Stack, Stacker
from fedfrag.pool.store import Snapshot
from fedfrag.pool.vote import Vote
from fedfrag.study import Study


class _Terms(BaseModel):
    model_config = ConfigDict(extra="forbid")

    arrivals: list[int]
    trusted_sites: tuple[int, ...]
    committee: list[str] = Field(default=[], max_length=MAX_MEMBERS)
    seating: list[list[Annotated[int, Field(ge=UNUSED, lt=MAX_WIDTH)]]] | None = None


def request(pool: Snapshot, arrivals: Sequence[int], study: Study) -> ConfigRecord:
    terms, stacker = _Terms(arrivals=list(arrivals), trusted_sites=study.trusted_sites), b""
    if pool.stack:
        terms.committee, terms.seating, stacker = (
            pool.stack.committee,
            pool.stack.seating,
            pool.stack.stacker.to_bytes(),
        )
    return ConfigRecord({"members": list(pool.files.values()), "terms": terms.model_dump_json(), "stacker": stacker})


@dataclass(frozen=True)
class Examined:
    vote: Vote
    arrivals: list[int]

    @classmethod
    def read(cls, record: ConfigRecord, study: Study, check: bool = False) -> Self:
        """`check` is for a request from another machine, whose members are then tried like an upload."""
        files, terms, stacker = record.get("members"), record.get("terms"), record.get("stacker")
        if not (files and isinstance(files, list) and isinstance(files[0], bytes) and isinstance(stacker, bytes)):
            raise FedfragError("The request holds no pool.")
        for file in files * check:
            Voter(Member.from_bytes(file), study).check()
        try:
            return cls(*_built(tuple(files), str(terms), stacker, study))
        except (FedfragError, IndexError, KeyError, SafetensorError, TypeError, ValueError) as error:
            raise FedfragError("The parts of the request's pool don't fit together.") from error

    def counts(self, held_out: Images) -> Counts:
        return Counts.of(self.vote, scored_part(held_out, len(self.vote.study.classes)), self.arrivals, FEWEST_A_ROW)


@lru_cache(maxsize=1)  # a worker answers for many sites in a row
def _built(files: tuple[bytes, ...], written: str, stacker: bytes, study: Study) -> tuple[Vote, list[int]]:
    terms = _Terms.model_validate_json(written)
    stack = Stack(terms.committee, terms.seating, Stacker.from_bytes(stacker)) if stacker else None
    pool = Snapshot(0, {member_id(file): file for file in files}, stack)
    vote = Vote(pool, study.with_options(trusted_sites=terms.trusted_sites), threads=1)
    if sorted(terms.arrivals) != list(range(len(pool.files))):
        raise ValueError("the order is not of these members")
    trial = vote.hear(np.zeros((1, study.channels, *study.image_size), np.uint8), *vote.chosen(None).popitem())
    if not np.isfinite(trial.probabilities).all():
        raise ValueError("the answers are not finite")
    return vote, terms.arrivals
