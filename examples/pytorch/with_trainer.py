"""A Hugging Face Trainer. It resumes from the checkpoint that is named."""

import sys

import task
from transformers import Trainer, TrainingArguments

import rngckpt


def main() -> None:
    args = TrainingArguments(
        "checkpoints",
        use_cpu=True,
        num_train_epochs=task.EPOCHS,
        per_device_train_batch_size=task.BATCH,
        learning_rate=0.01,
        save_steps=task.SAVE_EVERY,
        dataloader_num_workers=1,
        ddp_find_unused_parameters=False,
        data_seed=0,
        disable_tqdm=True,
    )
    trainer = Trainer(task.Net(), args, train_dataset=task.NoisyPoints())
    task.seed(args.process_index)
    rngckpt.transformers.track(trainer)

    trainer.train(resume_from_checkpoint=sys.argv[1] if len(sys.argv) > 1 else None)
    task.report(args.process_index, trainer.model)


if __name__ == "__main__":
    main()
