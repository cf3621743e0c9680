"""A script for Hugging Face's Trainer that knows nothing of rankwise: `hugging_face_train.py OUTPUT_DIR [FAULT]`.

Its steps and faults are those of lightning_fit.py.
"""

import os
import signal
import sys
import time

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

OUTPUT_DIR = os.path.expandvars(sys.argv[1])
FAULT = sys.argv[2] if len(sys.argv) > 2 else None
signals = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        loss = (self.net(x) - labels).square().mean()
        step = trainer.state.global_step
        if trainer.args.process_index == 1 and step == 5:
            if FAULT == "nan":
                loss = loss * float("nan")
            if FAULT == "hang":
                time.sleep(9999)
        if FAULT == "wait" and step == 2 and os.environ["RANKWISE_ATTEMPT"] == "1":
            print("waiting")
            while not signals:
                time.sleep(0.05)
        return {"loss": loss}


if FAULT == "wait":
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
args = TrainingArguments(
    OUTPUT_DIR,
    use_cpu=True,
    num_train_epochs=3,
    per_device_train_batch_size=4,
    logging_steps=1,
    eval_strategy="epoch",
    save_strategy="no",
    report_to=[],
)
torch.manual_seed(0)
data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(64, 4)]
trainer = Trainer(model=Model(), args=args, train_dataset=data, eval_dataset=data[:16])
trainer.train(resume_from_checkpoint=get_last_checkpoint(OUTPUT_DIR) if os.path.isdir(OUTPUT_DIR) else None)
trainer.save_model()
print("finished at step", trainer.state.global_step)
