"""On PYTHONPATH, this makes every rank save each batch that it is given, and die or meet NaNs at a chosen step."""

import os

if "RANK" in os.environ and "RECORD_BATCHES" in os.environ:
    import numpy as np

    from lakemill_training.engine.trainer import Trainer

    real_step, real_backward = Trainer.step, Trainer.backward

    def step(self, number, tokens, *more, **options):
        if os.environ.get("DIE_AT_STEP") == str(number):
            os._exit(1)
        np.save(f"{os.environ['RECORD_BATCHES']}/{number}-{self.samples(number)[0]}-{os.environ['RANK']}.npy", tokens)
        return real_step(self, number, tokens, *more, **options)

    def backward(self, number, tokens):
        losses, gradients = real_backward(self, number, tokens)
        if str(number) in os.environ.get("NAN_AT_STEPS", "").split():
            return losses * np.nan, [each.mul_(np.nan) for each in gradients]
        return losses, gradients

    Trainer.step, Trainer.backward = step, backward
