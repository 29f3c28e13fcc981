"""The walk finds state wherever it is, and what it cannot bring back is named."""

import contextlib
import os
import pickle
import random
import tempfile
import threading
import time

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import cases
import hiding
import ranks
from rngckpt._base.errors import Error
from rngckpt._state import blocks, borders, process
from rngckpt._state.changes import Changes, Objects
from rngckpt._state.walk import Scope
from rngckpt.lightning import RNGCheckpoint

FULL = bool(os.environ.get("RNGCKPT_TEST_FULL"))
KINDS = len(hiding.COUNTERS)


def noted(root, is_own_run=True):
    objects = Objects(lambda: Scope({"root": root}))
    objects.is_own_run = is_own_run
    return objects


def carried(make, change, is_own_run=True):
    """The first object, a second that has been given its changes, and what became of that."""
    first = make()
    before = noted(first)
    change(first)
    reading = before.read()
    stored, second = reading.changes.encode(), make()
    return first, second, noted(second, is_own_run).write(Changes.decode(stored), contextlib.ExitStack()), reading


@pytest.mark.parametrize("seed", range(KINDS * (20 if FULL else 3)))
def test_a_hidden_counter_comes_back_or_is_named(seed):
    expected = []

    def change(hidden):
        expected.extend(hidden.advance() for _ in range(9))

    whole = hiding.Hidden(seed)
    change(whole)
    _, second, outcome, reading = carried(lambda: hiding.Hidden(seed), lambda each: [each.advance() for _ in range(6)])
    if named := reading.notes["unseen"] + outcome.lost + outcome.left:
        assert second.kind == "cursor", named
    else:
        assert [second.advance() for _ in range(3)] == expected[6:]


class Late(pl.LightningModule):
    """The counter first matters long after the repeated steps."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.hidden = torch.nn.Linear(4, 1), hiding.Hidden(seed)

    def training_step(self, batch, _):
        count = self.hidden.advance()
        return self.net(batch + torch.rand(4)).pow(2).mean() * (1 + count * (self.global_step > 9))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def _fit(seed, path=None, ours=True):
    saver = pl.callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=3, save_top_k=-1)
    module = Late(seed)
    with ranks.heard():
        trainer = cases.make_trainer(pl, 1, ".", max_epochs=4, callbacks=[saver, *[RNGCheckpoint()] * ours])
        trainer.fit(module, DataLoader(torch.ones(3, 4)), ckpt_path=path)
    return module.net.weight.tolist()


@pytest.mark.parametrize("seed", range(1000, 1000 + KINDS * (4 if FULL else 1), 1 if FULL else 3))
def test_a_fit_with_a_hidden_counter_has_the_same_bits_or_a_verdict_that_names_it(seed):
    def job():
        return _fit(seed), _fit(seed, "out/step=3.ckpt"), _fit(seed, "out/step=3.ckpt", ours=False)

    whole, resumed, control = ranks.alone(job, environment=ranks.CHECKED)
    (resume,) = ranks.resumes()
    assert control != whole
    if resume["verdict"] == "verified":
        assert resumed == whole
    else:
        assert any(each in resume["text"] for each in ("Cursor", "[objects] training has")), resume["text"]


def test_the_class_of_a_record_in_a_long_list_is_walked():
    def make():
        cls = type("Row", (), {"seen": [], "__module__": hiding.__name__})
        return [cls() for _ in range(2000)]

    assert carried(make, lambda rows: rows[0].seen.append(1))[1][0].seen == [1]


def test_code_that_python_has_specialized_sees_the_attributes_of_a_new_object():
    def total(holders):
        return sum(each.inner for each in holders)

    first, second, *_ = carried(list, lambda holders: holders.extend(map(hiding.WRAPPERS[0][0], range(99))))
    assert total(first) == total(second)


def test_a_path_names_a_closure():
    def make():
        rows = hiding.COUNTERS["cursor"][0]()
        root = hiding.Plain()
        root.schedule = lambda: next(rows)
        return root

    assert carried(make, id)[3].notes["unseen"] == ["root.schedule.<closure>.rows, a Cursor"]


@pytest.mark.parametrize("seed", range(30))
def test_a_set_of_numbers_goes_on_in_the_same_order(seed):
    def churn(pool, chance):
        for _ in range(chance.choice([3, 40, 900])):
            number = chance.randrange(-5, 5000)
            pool.add((number, 0.5) if seed % 3 == 0 else number)
            if chance.random() < 0.3:
                pool.discard(next(iter(pool)))
        pool.update([(1, 0.5), (2, 0.5)] if seed % 3 == 0 else [1, 2])
        return list(pool), pool.pop()

    first, second, *_ = carried(set, lambda pool: churn(pool, random.Random(seed)))
    assert list(first) == list(second)
    assert churn(first, random.Random(-seed)) == churn(second, random.Random(-seed))


def test_a_set_of_ids_is_found_again():
    def make():
        return {"owners": [hiding.Plain() for _ in range(400)], "few": set(), "all": set()}

    def change(root):
        root["few"].add(id(root["owners"][7]))
        root["all"].update(map(id, root["owners"]))

    _, second, *_ = carried(make, change)
    assert (second["few"], second["all"]) == ({id(second["owners"][7])}, set(map(id, second["owners"])))


def test_a_file_without_a_name_is_named():
    with tempfile.TemporaryFile("w+") as file:
        assert noted({"spill": file}).read().notes["unseen"] == ["root['spill'], a TextIOWrapper"]


def test_a_package_that_an_installer_has_put_anywhere_is_not_the_users(tmp_path):
    (tmp_path / "tool-1.dist-info").mkdir()
    (tmp_path / "tool-1.dist-info" / "RECORD").write_text("tool/part.py,,\n")
    modules = [{"__name__": f"{top}.part", "__file__": str(tmp_path / top / "part.py")} for top in ("tool", "mine")]
    assert list(map(borders.is_users, modules)) == [False, True]


def test_a_running_thread_of_the_users_is_named():
    over = threading.Event()
    (thread := threading.Thread(target=lambda: over.wait(), name="feeder")).start()
    try:
        assert 'the thread "feeder"' in noted([]).read().notes["unseen"]
    finally:
        over.set()
        thread.join()


def test_data_that_training_leaves_alone_is_not_stored():
    def make():
        records = [{"x": torch.full((2,), n)} for n in range(2000)]
        return {"n": 0, "table": np.ones(1 << 22), "paths": [f"a/{n}" for n in range(99999)], "records": records}

    _, second, _, reading = carried(make, lambda root: root.update(n=1, best=root["table"][5:]))
    assert len(reading.changes.encode()) + len(reading.start) < 4096
    assert second["n"] == 1 and second["best"].base is second["table"]


def test_a_failed_restore_can_be_taken_back():
    def make():
        return {"items": [1], "tensor": torch.zeros(2), "gone": 1}

    first, second = make(), make()
    before = noted(first)
    first["items"].append(2), first["tensor"].add_(1), first.pop("gone"), first.update(new=[3])
    with contextlib.ExitStack() as undo:
        noted(second).write(before.read().changes, undo)
        assert repr(second) == repr(first)
    assert repr(second) == repr(make())


def test_a_clock_is_moved_by_the_time_away_and_a_sum_of_its_size_is_not():
    reading, then = time.monotonic(), process.Clocks.now()
    now, total = process.Clocks(then.wall + 50, 7.0, 1.0), float(np.float32(reading - 0.25)) + 2**-30 / 3
    assert then.moved(reading, now) == pytest.approx(7.0, abs=0.5)
    assert then.moved(then.wall - 0.1234567, now) == pytest.approx(now.wall, abs=0.5)
    assert [then.moved(each, now) for each in (float(int(reading)), 0.5)] == [int(reading), 0.5]
    assert reading > 1e6 or then.moved(total, now) == total  # past that, a double has no finer steps than the clock


@pytest.mark.parametrize(("is_own_run", "lost"), [(True, []), (False, ["root['call']"])])
def test_a_checkpoint_from_elsewhere_cannot_name_a_function_that_the_program_lacks(is_own_run, lost):
    _, second, outcome, _ = carried(dict, lambda root: root.update(call=os.system, n=1), is_own_run)
    assert (outcome.lost, second.get("call"), second["n"]) == (lost, os.system if is_own_run else None, 1)


def test_stored_objects_are_plain_data():
    with pytest.raises(Error, match="may hold only plain data"):
        Changes.decode(pickle.dumps(os.system))
    assert blocks.loads(blocks.dumps([1j, -0.0, b"", {(1, "a"): None}])) == [1j, -0.0, b"", {(1, "a"): None}]
