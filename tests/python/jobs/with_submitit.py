"""Submits the job, and prints its id."""

import submitit


class Task(submitit.helpers.Checkpointable):
    def __call__(self):
        import lightning.pytorch as pl
        import parts

        pl.seed_everything(1, verbose=False)
        model = parts.Model({"lr": 0.01})
        pl.Trainer(**parts.options(enable_checkpointing=False)).fit(model, parts.Data())
        parts.report(model)


executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(time=30, additional_parameters={"rng-ckpt": True})
print(executor.submit(Task()).job_id)
