"""What decides a run's kernels and its order of adding, as far as a CPU shows it. tests/cuda has the rest."""

import pickle
import platform
import warnings

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import ranks
import rngckpt
from rngckpt._base import sums, tensors, tree, versions
from rngckpt._session import environment
from rngckpt._torch import compat, compiling, determinism

recent = pytest.mark.skipif(torch.__version__ < "2.6", reason="it needs PyTorch 2.6")

# ---- torch.compile


def marking(graph, inputs):
    """A backend whose results show which sizes are dynamic, as a real one's last bits may."""
    dynamic = sum(isinstance(each, torch.SymInt) for each in inputs)
    return lambda *args: [each + dynamic for each in graph(*args)]


def run_calls(calls, saved=None, first=()):
    """Each call is a number of rows, which is negative in evaluation. Gives the shapes before each, and its result."""
    compiling.watch()
    function = torch.compile(lambda x: (x * 0).sum(), backend=marking)

    def call(rows):
        with torch.set_grad_enabled(rows > 0):
            return function(torch.ones(abs(rows), 3)).item()

    list(map(call, first))
    for _each_model in range(2):
        compiling.write(tree.decode(saved) if saved else {})
    return [(tree.encode(compiling.read()), call(rows)) for rows in calls]


@pytest.mark.full
@recent
@pytest.mark.parametrize(
    ("calls", "cut", "diverges"),
    [
        pytest.param([8, 5, 8, -8], 2, True, id="after a short batch"),
        pytest.param([8, 5, 8], 1, True, id="at a short batch"),
        pytest.param([8, -8, -5, 8, -8], 3, True, id="only evaluation is dynamic"),
        pytest.param([-8, 8, 5, 8, -8], 3, True, id="only training is dynamic"),
        pytest.param([8, 1, 8, 1, 8], 2, False, id="a batch of one"),
        pytest.param([8, 1, 8, 5, 8], 1, True, id="at a batch of one"),
    ],
)
def test_torch_compile_goes_on_with_the_shapes_that_it_had(calls, cut, diverges):
    def results(*args):
        return [result for _, result in ranks.alone(run_calls, calls[cut:], *args)]

    saved, wanted = zip(*ranks.alone(run_calls, calls)[cut:])
    assert results(saved[0]) == list(wanted)
    assert results(saved[0], calls[:1]) == list(wanted)  # as for a snapshot, which comes after a first step
    assert (results() != list(wanted)) == diverges


@recent
@pytest.mark.full
def test_a_checkpoint_carries_the_shapes():
    def job(resuming):
        model = rngckpt.pytorch.track(torch.compile(torch.nn.Linear(4, 1), backend=marking))
        if resuming:
            rngckpt.restore("c", 1)
        else:
            model(torch.zeros(8, 4)), model(torch.zeros(5, 4))
            with ranks.heard() as said:
                rngckpt.save("c", 1)
            assert not said
        return (model(torch.zeros(8, 4)) - model.bias).round().max().item()

    assert ranks.alone(job, False) == ranks.alone(job, True) == 1


# ---- DDP


def train_with_power_sgd(rank, how):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))
    model = rngckpt.pytorch.track(DistributedDataParallel(net))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, warm_start=how["warm"])
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with ranks.heard() as said:
        if how["start"]:
            net.load_state_dict(torch.load("weights"))
        if how["restore"]:
            rngckpt.restore("c", 4)
        for step in range(how["start"], 7):
            optimizer.zero_grad()
            model(torch.rand(4, 16, generator=torch.Generator().manual_seed(2 * step + rank))).square().sum().backward()
            optimizer.step()
            if step == 3:
                rngckpt.save("c", 4)
                if rank == 0:
                    torch.save(net.state_dict(), "weights")
    return [each.tolist() for each in net.parameters()], said


@pytest.mark.parametrize("warm", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_communication_hook_goes_on_with_its_state(warm):
    whole = ranks.run(2, train_with_power_sgd, {"warm": warm, "start": 0, "restore": False})
    assert [said for _, said in whole] == [[], []]
    assert ranks.run(2, train_with_power_sgd, {"warm": warm, "start": 4, "restore": True}) == whole
    assert ranks.run(2, train_with_power_sgd, {"warm": warm, "start": 4, "restore": False}) != whole


def test_what_a_hook_holds_and_cannot_be_saved_is_named():
    def job(_rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        model.register_comm_hook({"levels": iter([1, 2])}, lambda state, bucket: None)
        with ranks.heard() as said:
            rngckpt.pytorch.track(model)
            rngckpt.save("c", 1)
        return said

    (warning,) = ranks.run(2, job)[0]
    assert "[comm-hook] the dict.levels" in warning


def test_gradients_that_are_views_lie_where_they_lay_on_two_ranks():
    def job(_rank, how):
        net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 7))
        model = rngckpt.pytorch.track(DistributedDataParallel(net, gradient_as_bucket_view=True))
        if how == "save":
            model(torch.ones(3)).sum().backward()
            model.zero_grad()
            rngckpt.save("c", 1)
        elif how == "restore":
            rngckpt.restore("c", 1)
        model(torch.ones(3)).sum().backward()
        return [each.grad.storage_offset() for each in net.parameters()]

    assert ranks.run(2, job, "save") == ranks.run(2, job, "restore") != ranks.run(2, job, "control")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP has one group of parameters for each layer")
def test_fsdp_with_several_groups_of_parameters_is_looked_through():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
    from torch.distributed.tensor import Shard

    def job(_rank):
        meshes = [init_device_mesh("cpu", (2,), mesh_dim_names=(name,)) for name in "ab"]
        infos = [FSDPMeshInfo(mesh, shard_mesh_dim=0) for mesh in meshes]
        infos[1].shard_process_group = torch.distributed.new_group()
        layer = torch.nn.Linear(4, 4)
        fully_shard(
            layer, mesh=meshes[0], shard_placement_fn=lambda p: ShardPlacementResult(Shard(0), infos[p.ndim - 1])
        )
        held = [compat.holds_unreduced_gradient(layer)]
        layer.set_requires_gradient_sync(False)
        layer(torch.ones(4)).sum().backward()
        return len(layer._get_fsdp_state()._fsdp_param_groups), [*held, compat.holds_unreduced_gradient(layer)]

    assert ranks.run(2, job) == [(2, [False, True])] * 2


# ---- Tensors


@recent
def test_an_output_that_a_cuda_graph_has_overwritten_is_not_read():
    output = torch.ones(4)
    torch._C._set_throw_on_mutable_data_ptr(output)  # the nearest that a build without CUDA has
    assert not tensors.is_dense(output)
    assert sums.of_tensors([output]) == []


# ---- Deterministic kernels. They are turned on by hand here, since a CPU run does not get them.


def settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.backends.cudnn.benchmark,
    )


def test_a_run_on_a_cpu_keeps_its_settings(capfd):
    def job():
        torch.backends.cudnn.benchmark = True
        before = settings()
        determinism.install()
        torch.optim.SGD(torch.nn.LSTM(2, 2, 2, dropout=0.5).to("cpu").parameters(), 0.1)
        return before == settings()

    assert ranks.alone(job)
    assert capfd.readouterr().err == ""


def optimizer_on_a_gpu():
    class Claiming(torch.nn.Parameter):
        is_cuda = True

    torch.optim.SGD([Claiming(torch.ones(2))], 0.1)


@pytest.mark.parametrize(
    ("switch", "before", "after", "wanted"),
    [
        pytest.param("", None, None, (True, True, False, False), id="by default"),
        pytest.param("0", None, None, (False, False, True, True), id="switched off"),
        pytest.param("", False, None, (False, False, True, True), id="the script said no"),
        pytest.param("", None, False, (False, False, True, True), id="the script says no later"),
        pytest.param("", True, None, (True, False, True, False), id="the script said strict"),
        pytest.param("", None, True, (True, False, True, False), id="the script says strict later"),
    ],
)
def test_what_the_script_says_about_deterministic_algorithms_wins(switch, before, after, wanted, capfd):
    def job():
        determinism.install()
        if before is not None:
            torch.use_deterministic_algorithms(before)
        optimizer_on_a_gpu()
        torch.backends.cudnn.benchmark = True
        if after is not None:
            torch.use_deterministic_algorithms(after)
        optimizer_on_a_gpu()
        return settings()

    assert ranks.alone(job, environment={"RNGCKPT_DETERMINISTIC": switch}) == wanted
    assert capfd.readouterr().err.count("RNGCKPT_DETERMINISTIC=0") == (switch != "0" and before is not False)


def test_an_operation_without_a_deterministic_form_runs_and_is_named_once(capfd):
    def job():
        warnings.simplefilter("error")
        determinism.turn_on()
        pickle.loads(pickle.dumps(warnings.filters[0]))[1].match("")
        with pytest.raises(UserWarning):
            warnings.warn("the script's own", stacklevel=1)
        return [torch.zeros(2).put_(torch.tensor([1]), torch.ones(1)).tolist() for _ in range(2)]

    assert ranks.alone(job) == [[0, 1]] * 2
    assert capfd.readouterr().err.count("rng-ckpt: put_ has no deterministic form") == 1


@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=[pytest.mark.full, recent])])
def test_attentions_backward_alone_runs_in_strict_mode(backend):
    def gradient():
        torch.manual_seed(0)
        query = torch.rand(1, 2, 8, 4, requires_grad=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        (torch.compile(attend, backend=backend) if backend else attend)(query, query, query).sum().backward()
        return query.grad.tolist()

    def job():
        modes, plain = [], gradient()
        determinism.install()
        determinism.turn_on()

        def watched(backward, device):
            return determinism._strictly(lambda: (modes.append(settings()[:2]), backward())[1], device)

        _kept = compat.wrap_attention_backward(watched, ("_scaled_dot_product_flash_attention_for_cpu_backward",))
        return gradient() == plain, modes, settings()[:2]

    assert ranks.alone(job) == (True, [(True, False)], (True, True))


# ---- Versions and devices


def test_another_model_of_gpu_is_named(monkeypatch):
    monkeypatch.setattr(environment, "_settings", lambda: {"device": "NVIDIA H100"})
    (risk,) = environment.risks((environment.KIND, b'{"device": "NVIDIA A100"}'))
    assert risk.startswith("[other-gpu] the job has moved from NVIDIA A100 to NVIDIA H100, so the bits may differ")


def test_each_release_outside_the_tested_range_gets_its_line(monkeypatch):
    assert versions.untested() == []
    monkeypatch.setitem(versions.RANGES, "Python", ("3.0", "3.8"))
    monkeypatch.setitem(versions.RANGES, "torch", ("9.0", "9.1"))
    assert versions.untested() == [
        f"Python {platform.python_version()} is newer than the releases that are tested, 3.0 to 3.8",
        f"torch {torch.__version__} is older than the releases that are tested, 9.0 to 9.1",
    ]
