"""A tiny model in a real framework, with our callback. Run each of two ranks as: trainers.py lightning|transformers

Loading a batch takes 0.2 s, a checkpoint is saved every three steps, and the fifth step raises.
Rank 1 takes 0.3 s longer for each forward pass.
"""

import os
import sys
import time

import torch

from slurm_hooks import job


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.2)
        return {"x": torch.ones(2)}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = torch.nn.Linear(2, 1), 0

    def forward(self, x):
        self.calls += 1
        time.sleep(0.3 if os.environ["RANK"] == "1" else 0)
        if self.calls == 5:
            raise ValueError("bad sample")
        return {"loss": self.layer(x).square().mean()}


def with_lightning():
    import lightning

    class Model(Net, lightning.LightningModule):
        def training_step(self, batch, _):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callbacks = [job.LightningCallback(), lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=3)]
    trainer = lightning.Trainer(max_steps=6, accelerator="cpu", devices=2, logger=False, callbacks=callbacks)
    trainer.fit(Model(), torch.utils.data.DataLoader(SlowData()))


def with_transformers():
    import transformers

    arguments = transformers.TrainingArguments(
        "out", max_steps=6, save_steps=3, per_device_train_batch_size=1, use_cpu=True, report_to="none"
    )
    transformers.Trainer(Net(), arguments, train_dataset=SlowData(), callbacks=[job.TrainerCallback()]).train()


if __name__ == "__main__":
    {"lightning": with_lightning, "transformers": with_transformers}[sys.argv[1]]()
