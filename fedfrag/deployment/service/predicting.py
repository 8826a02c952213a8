"""Answering for images from the pool as it is at that moment."""

import io

import numpy as np
from PIL import Image

from fedfrag.data.decoding import Encoded, decode
from fedfrag.data.images import Pixels
from fedfrag.deployment import limits
from fedfrag.deployment.v1.study_pb2 import Images, Prediction, Predictions
from fedfrag.errors import FedfragError, suggestion
from fedfrag.learners.voter import Voter
from fedfrag.pool import rules
from fedfrag.pool.store import Entry, Store
from fedfrag.pool.vote import Vote, resolve

# Pillow knows many more, and hands some to other programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF")


class Predictor:
    """For one thread, but for `expect`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._vote: Vote | None = None
        self._state: object = None
        self._arrived: dict[int, dict[str, Voter]] = {}

    def expect(self, entry: Entry) -> None:
        """Keep the voters that a site's checks have built, since building them is most of a vote's start."""
        self._arrived[entry.site] = entry.voters

    def __call__(self, images: Images) -> Predictions:
        known = [*rules.RULES, rules.STACKED]
        if images.rule and images.rule not in known:  # module:function would run the caller's choice of code
            raise FedfragError(f'The server has no rule "{images.rule}". {suggestion(images.rule, known, "rules")}')
        pixels, vote, classes = self._pixels(images), self._current(), self._store.study.classes
        rule = images.rule or vote.default_rule
        tally = vote(pixels, resolve(rule))
        found = [
            Prediction(label=classes[row.argmax()], probabilities=row.tolist(), agreement=agreement)
            for row, agreement in zip(tally.probabilities[rule], tally.agreement.tolist(), strict=True)
        ]
        notes = () if images.rule else vote.snapshot.notes()
        return Predictions(
            predictions=found, classes=classes, rule=rule, pool_version=vote.snapshot.version, notes=notes
        )

    def _current(self) -> Vote:
        with self._store.reading():
            version = self._store.version()
            state = version, self._store.stack_progress(version), self._store.is_stacked(), self._store.study
            if self._vote and state == self._state:
                return self._vote
            snapshot = self._store.snapshot()
        ready = dict(self._vote.voters if self._vote else {})
        for voters in list(self._arrived.values()):
            ready |= voters
        self._vote, self._state = Vote(snapshot, self._store.study, ready=ready), state
        return self._vote

    def _pixels(self, images: Images) -> Pixels:
        study, raw = self._store.study, images.pixels
        shape = study.channels, *study.image_size
        count, rest = divmod(len(raw), int(np.prod(shape)))
        if rest or bool(count) == bool(images.files):
            raise FedfragError(f"Give either files, or uint8 pixels for whole images of shape {shape}.")
        if count + len(images.files) > limits.IMAGES_A_CALL:
            raise FedfragError(f"A call takes at most {limits.IMAGES_A_CALL:,} images. Send them in several.")
        if count:
            return np.frombuffer(raw, np.uint8).reshape(count, *shape)
        files = [Encoded(f"File {number}", content) for number, content in enumerate(images.files, 1)]
        if sum(map(_pixel_count, files)) > limits.PIXELS_A_CALL:
            raise FedfragError(
                f"A call's files may have {limits.PIXELS_A_CALL:,} pixels in all. Send fewer or smaller."
            )
        return decode(files, study)


def _pixel_count(file: Encoded) -> int:
    try:
        image = Image.open(io.BytesIO(file.content), formats=_FORMATS)
    except Image.DecompressionBombError:
        return limits.PIXELS_A_CALL + 1
    except (OSError, ValueError) as error:
        raise FedfragError(f"{file} is not an image in one of these formats: {', '.join(_FORMATS)}.") from error
    return image.width * image.height
