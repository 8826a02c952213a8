import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedfrag.federation import compression


def test_rounding_errors_are_carried_and_do_not_add_up():
    rng = np.random.default_rng(0)
    model = {"head": np.zeros((4, 50), np.float32), "offset": np.zeros(4, np.float32)}
    step = {name: rng.normal(size=array.shape).astype(np.float32) for name, array in model.items()}
    memory = RecordDict()
    compression.receive(RecordDict({compression.UPDATE: ConfigRecord()}), memory, model)
    sent = [compression._unpack(compression.send(step, memory, 2), model)["head"] for _ in range(50)]
    assert np.abs(sent[0] - step["head"]).max() > 0.5
    assert np.abs(np.mean(sent, axis=0) - step["head"]).max() < 0.05
