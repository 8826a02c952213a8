"""Answering for images from the pool as it is at that moment."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from fedfrag.data import dicom
from fedfrag.data.decoding import decode
from fedfrag.data.images import Pixels
from fedfrag.data.opening import Encoded
from fedfrag.deployment import limits
from fedfrag.deployment.v1.study_pb2 import Images, Prediction, Predictions
from fedfrag.errors import FedfragError, suggestion
from fedfrag.pool import answers, rules
from fedfrag.pool.live import Live
from fedfrag.study import Study

# Pillow knows many more, and hands some to other programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF")


class Predictor:
    def __init__(self, live: Live) -> None:
        self._live = live

    def __call__(self, images: Images) -> Predictions:
        rule, pixels, vote = built_in(images.rule), self._pixels(images), self._live.vote()
        threshold = images.threshold if images.HasField("threshold") else None
        found = answers.predictions(vote, pixels, [None] * len(pixels), rule, threshold, images.early)
        sent = [
            Prediction(
                label=one.label, probabilities=one.probabilities.values(), agreement=one.agreement,
                calibrated=one.calibrated, abstained=one.abstained, asked=one.asked,
            )
            for one in found
        ]  # fmt: skip
        return Predictions(
            predictions=sent, classes=vote.study.classes, rule=found[0].rule, pool_version=vote.snapshot.version,
            notes=answers.notes(vote, rule),
        )  # fmt: skip

    def _pixels(self, images: Images) -> Pixels:
        study, raw = self._live.store.study, images.pixels
        shape = study.channels, *study.image_size
        count, rest = divmod(len(raw), int(np.prod(shape)))
        if rest or bool(count) == bool(images.files):
            raise FedfragError(f"Give either files, or uint8 pixels for whole images of shape {shape}.")
        if count + len(images.files) > limits.IMAGES_A_CALL:
            raise FedfragError(f"A call takes at most {limits.IMAGES_A_CALL:,} images. Send them in several.")
        if count:
            return np.frombuffer(raw, np.uint8).reshape(count, *shape)
        return decode_sent([Encoded(f"File {n}", content) for n, content in enumerate(images.files, 1)], study)


def built_in(rule: str | None) -> str | None:
    known = [*rules.RULES, rules.STACKED]
    if rule and rule not in known:  # module:function would run the caller's choice of code
        raise FedfragError(f'The server has no rule "{rule}". {suggestion(rule, known, "rules")}')
    return rule or None


def decode_sent(files: Sequence[Encoded], study: Study) -> Pixels:
    """Files from another machine, of which the formats and sizes are checked first."""
    if sum(map(_pixel_count, files)) > limits.PIXELS_A_CALL:
        raise FedfragError(f"A call's files may have {limits.PIXELS_A_CALL:,} pixels in all. Send fewer or smaller.")
    return decode(files, study)


def _pixel_count(file: Encoded) -> int:
    try:
        if dicom.starts_so(file.content):
            if dicom.DEFLATED in file.content:
                raise FedfragError(f"{file} is deflated DICOM, whose size can't be checked. Send it in another form.")
            return dicom.pixel_count(io.BytesIO(file.content))
        image = Image.open(io.BytesIO(file.content), formats=_FORMATS)
    except Image.DecompressionBombError:
        return limits.PIXELS_A_CALL + 1
    except (OSError, ValueError) as error:
        raise FedfragError(f"{file} is not an image in one of these formats: {', '.join(_FORMATS)}, DICOM.") from error
    return image.width * image.height
