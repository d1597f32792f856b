"""A simulated device that saves every graph that it is asked about or given."""

import hashlib
from pathlib import Path

from nnsched import driver


class SpyDriver(driver.find_driver("simulated")):
    def __init__(self, level, folder):
        super().__init__(level=level)
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def keep(self, step):
        if step:
            (self.folder / f"{hashlib.sha256(step.graph).hexdigest()}.onnx").write_bytes(step.graph)

    def supported_operations(self, model):
        self.keep(model.whole())
        model.probe(self.keep)
        return super().supported_operations(model)

    def prepare(self, model, options):
        self.keep(model)
        return super().prepare(model, options)
