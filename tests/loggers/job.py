"""Trains with the loggers that its first argument names, and is killed in the step that the link `kill` gives."""

import contextlib
import os
import signal
import sys
import time

import torch

OUT = f"out/{time.strftime('%F_%H-%M-%S')}"
DATA = torch.arange(96.0).view(24, 4) / 96
NET = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))


def loss_at(step, batch):
    with contextlib.suppress(FileNotFoundError):
        if os.readlink("kill") == str(step):
            os.unlink("kill")
            time.sleep(0.5)  # so that the loggers have stored steps past the checkpoint
            os.kill(os.getpid(), signal.SIGKILL)
    return NET(batch).pow(2).mean()


def plain():
    import mlflow
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    writer, optimizer = SummaryWriter(), torch.optim.Adam(NET.parameters())
    wandb.init(dir=OUT)
    with mlflow.start_run():
        mlflow.log_param("folder", OUT)
        for step, batch in enumerate(DATA.split(2)):
            (loss := loss_at(step, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            writer.add_scalar("loss", loss.item(), step)
            writer.flush()
            wandb.log({"loss": loss.item()})
            mlflow.log_metric("loss", loss.item(), step)
    writer.close()


def lightning():
    from lightning_utilities.core.imports import RequirementCache

    RequirementCache._check_extras_available = lambda *_: True  # conda-forge's typeshed-client is older, and works

    import lightning.pytorch as pl
    from lightning.pytorch.cli import LightningCLI

    class Model(pl.LightningModule):
        def __init__(self, folder: str = OUT):
            super().__init__()
            self.save_hyperparameters()
            self.net = NET

        def training_step(self, batch):
            self.log("loss", loss := loss_at(self.global_step, batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    loggers = [pl.loggers.CSVLogger(OUT, flush_logs_every_n_steps=3), pl.loggers.TensorBoardLogger(OUT, max_queue=1)]
    loggers += [pl.loggers.WandbLogger(), pl.loggers.MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])]
    options = {"max_epochs": 3, "log_every_n_steps": 1, "enable_progress_bar": False}
    cli = LightningCLI(Model, run=False, args=[], seed_everything_default=0, trainer_defaults=options)
    cli.trainer.loggers = loggers
    cli.trainer.fit(cli.model, torch.utils.data.DataLoader(DATA, 6))


def trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = NET

        def forward(self, x):
            return {"loss": loss_at(trainer.state.global_step, x)}

    options = {"per_device_train_batch_size": 6, "save_steps": 4, "logging_steps": 1, "use_cpu": True}
    arguments = TrainingArguments(OUT, report_to=["tensorboard", "wandb", "mlflow"], **options)
    trainer = Trainer(Model(), arguments, train_dataset=torch.utils.data.StackDataset(x=DATA))
    trainer.train()


torch.manual_seed(0)
NET[1].reset_parameters()
globals()[sys.argv[1]]()
