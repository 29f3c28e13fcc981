"""Its output folder is named by the clock. Without SEED it is unseeded."""

import argparse
import os
import time

import lightning.pytorch as pl
import parts

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--pause", type=float, default=0)
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--test", action="store_true")
arguments = parser.parse_args()

if "SEED" in os.environ:
    pl.seed_everything(int(os.environ["SEED"]), verbose=False)
model, data = parts.Model({"lr": 0.01, "pause": arguments.pause}), parts.Data(arguments.workers)
name = os.environ.get("FOLD")
parts.tell(name, "began with", parts.digest((model.net[0].weight.tolist(), data.train.indices, list(set("abcdef")))))
saver = pl.callbacks.ModelCheckpoint(f"out/{time.time_ns()}")
nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", "1"))
settings = parts.options(max_epochs=arguments.epochs, callbacks=saver, num_nodes=nodes, devices=arguments.devices)
trainer = pl.Trainer(**settings)
trainer.fit(model, data)
if arguments.test:
    trainer.validate(model, data, verbose=False)
parts.report(model, name)
time.sleep(0.2)  # torch aborts if gloo is still freeing tensors when the interpreter ends
