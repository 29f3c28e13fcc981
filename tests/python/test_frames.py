"""A hook that waits for a loop's turn, beside torch.compile. tests/frames has the rest."""

import sys
from pathlib import Path

import torch

import ranks
from rngckpt._state import frames


def test_a_waiting_hook_does_not_make_torch_compile_compile_again():
    def job():
        graphs, turns = [], []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def double(x):
            torch._dynamo.graph_break()
            return 2 * x

        assert frames.problem() is None
        for step in range(4):
            if step % 2:
                frames.at_next_turn([sys._getframe()], lambda stack: not turns.append(len(stack)))
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert double(torch.ones(1)) == 2
        return len(graphs), len(turns), [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen]

    graphs, turns, compiled = ranks.alone(job)
    assert (graphs, turns) == (1, 2)
    assert __file__ in compiled
    assert not [name for name in compiled if "rngckpt" in Path(name).parts]
