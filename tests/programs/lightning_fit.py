"""A Lightning script that knows nothing of rankwise: `lightning_fit.py PACKAGE [FAULT]`.

It trains 3 epochs of 8 steps on each of 2 ranks. The faults `nan` and `hang` hit rank 1 in step 6. With `wait`, the
first attempt waits in step 3 for a signal. $WORKERS is the number of its training loader's workers.
"""

import importlib
import os
import signal
import sys
import time

import torch
from torch.utils.data import DataLoader

L = importlib.import_module(sys.argv[1])
FAULT = sys.argv[2] if len(sys.argv) > 2 else None
signals = []


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        if self.global_rank == 1 and self.global_step == 5:
            if FAULT == "nan":
                loss = loss * float("nan")
            if FAULT == "hang":
                time.sleep(9999)
        if FAULT == "wait" and self.global_step == 2 and os.environ["RANKWISE_ATTEMPT"] == "1":
            print("waiting")
            while not signals:
                time.sleep(0.05)
        self.log("loss", loss, prog_bar=True)
        self.log("mean_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if FAULT == "wait":
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = L.Trainer(
    accelerator="cpu", devices=devices, num_nodes=2 // devices, strategy="ddp", max_epochs=3, log_every_n_steps=1
)
data = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
batches = DataLoader(data, batch_size=4, num_workers=int(os.environ.get("WORKERS", 0)))
trainer.fit(Model(), batches, DataLoader(data, batch_size=16))
print("finished at step", trainer.global_step)
