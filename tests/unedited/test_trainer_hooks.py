"""Trainer scripts whose callbacks and optimizers do what Trainer's own resume does not expect."""

import os

import pytest
import torch

import scripts
import starts

pytestmark = pytest.mark.needs("transformers")


class Scale:
    value = 1.0


class WithObjects(torch.optim.SGD):
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            scale = self.state[each].setdefault("scale", Scale())
            scale.value *= 0.9
            each.grad *= scale.value
        super().step()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))

    def forward(self, x):
        return {"loss": self.net(x).pow(2).mean()}


def script(hook=None, make_optimizer=None, resumes=False, more=()):
    def train(options):
        from transformers import Trainer, TrainerCallback, TrainingArguments

        def shrink(*_, model, optimizer, **__):
            model.net[1].weight.data.mul_(0.9)
            optimizer.param_groups[0]["eps"] *= 10

        def die(_self, _args, state, *_, **__):
            options.passed(state.global_step)

        hooks = {"on_step_end": die, **dict(more)}
        callback = type("Hooks", (TrainerCallback,), hooks | ({hook: shrink} if hook else {}))
        torch.manual_seed(0)
        model, data = Model(), torch.utils.data.StackDataset(x=torch.rand(32, 4))
        optimizers = (make_optimizer and make_optimizer(model.parameters(), 0.1), None)
        arguments = TrainingArguments("out", use_cpu=True, save_steps=3, disable_tqdm=True, report_to=[])
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback()], optimizers=optimizers)
        trainer.train(resumes and os.path.isdir("out/checkpoint-6"))
        return [each.tolist() for each in model.parameters()]

    return train


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin"])
def test_a_hook_that_a_resume_runs_again_changes_no_weight_twice(hook):
    control = script(hook, resumes=True)
    starts.assert_exact(script(hook), scripts.Options(dies=8), control=control, again=starts.killed_and_resumed)


def test_what_a_callback_changes_in_the_arguments_the_state_and_the_optimizer_comes_back():
    def tighten(_self, args, state, *_, optimizer, **__):
        state.epochs_seen = getattr(state, "epochs_seen", 0) + 1
        optimizer.defaults["cuts"] = optimizer.defaults.get("cuts", 0) + 1
        args.max_grad_norm /= 3 * state.epochs_seen * optimizer.defaults["cuts"]

    job, control = (script(more={"on_epoch_end": tighten}, resumes=each) for each in (False, True))
    starts.assert_exact(job, scripts.Options(dies=8), control=control, again=starts.killed_and_resumed)


def test_an_optimizer_that_keeps_objects_resumes():
    """Trainer's own resume raises here, so there is no control."""
    job = script(make_optimizer=WithObjects)
    starts.assert_exact(job, scripts.Options(dies=8), control=False, again=starts.killed_and_resumed)
