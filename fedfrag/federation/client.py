"""The one ClientApp.

Its node's config names the `site`, the folder of `fragments` and the `device`, and which `fragment` is its own if
that is not the site's number. Its run's config holds the `study`, for strategies that know nothing of one.
"""

from functools import lru_cache
from pathlib import Path
from typing import cast

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedfrag.data.fragments import read_fragment
from fedfrag.errors import FedfragError
from fedfrag.federation import averaging, compression, examining
from fedfrag.federation.site import Site
from fedfrag.learners.panel import Panel
from fedfrag.learners.voter import Voter
from fedfrag.member import Member
from fedfrag.pool.committee import Committee
from fedfrag.pool.stacking import Sums
from fedfrag.study import Study

app = ClientApp()


@app.train("members")
def _members(message: Message, context: Context) -> Message:
    study = Study.model_validate_json(str(message.content.config_records["request"]["study"]))
    return _reply(message, _site(context).train_members(study))


@app.query("sums")
def _sums(message: Message, context: Context) -> Message:
    files = cast(list[bytes], message.content.config_records["request"]["committee"])
    return _reply(
        message, [Sums.at_site(*_committee(tuple(files), _study(context)), _site(context).training).to_bytes()]
    )


@app.query("counts")
def _counts(message: Message, context: Context) -> Message:
    examined = examining.Examined.read(message.content.config_records["request"], _study(context))
    return _reply(message, [examined.counts(_site(context).held_out).to_bytes()])


@app.train()
def _round(message: Message, context: Context) -> Message:
    """A round of FedAvg, or of any strategy that sends "arrays" and "config" as it does."""
    site, study, config = _site(context), _study(context), message.content.config_records["config"]
    content = RecordDict({"metrics": MetricRecord({"num-examples": len(site.training)})})
    if compression.UPDATE in message.content:
        start = compression.receive(message.content, context.state, averaging.initial_state(study))
        trained = averaging.train_round(site, study, start, config)
        content[compression.UPDATE] = compression.send(trained, context.state, cast(float, config["rounding"]))
    else:
        start = averaging.from_record(message.content.array_records["arrays"])
        content["arrays"] = averaging.to_record(averaging.train_round(site, study, start, config))
    return Message(content, reply_to=message)


@app.evaluate()
def _score(message: Message, context: Context) -> Message:
    """Flower's strategies ask for this unless told not to."""
    images = _site(context).held_out
    state = averaging.from_record(message.content.array_records["arrays"])
    right = (averaging.answers(state, _study(context), images.pixels) == images.labels).sum() if len(images) else 0
    metrics = MetricRecord({"accuracy": float(right / max(1, len(images))), "num-examples": len(images)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _site(context: Context) -> Site:
    config = context.node_config
    number = int(config["site"])
    return Site(
        number,
        *read_fragment(Path(str(config["fragments"])), int(config.get("fragment", number))),
        str(config["device"]),
    )


def _study(context: Context) -> Study:
    """For all answers but the members."""
    study = Study.model_validate_json(str(context.run_config["study"]))
    if study.epsilon:
        raise FedfragError("Under differential privacy a site sends only its members. Leave out epsilon, or this step.")
    return study


@lru_cache(maxsize=1)  # a worker answers for many sites in a row
def _committee(files: tuple[bytes, ...], study: Study) -> tuple[Committee, Panel]:
    voters = [Voter(Member.from_bytes(file), study) for file in files]
    return Committee(voters), Panel(voters)


def _reply(message: Message, files: list[bytes]) -> Message:
    return Message(RecordDict({"reply": ConfigRecord({"files": files})}), reply_to=message)
