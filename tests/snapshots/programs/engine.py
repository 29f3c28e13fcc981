"""The loop is in a generator that an object holds, as in Ignite. Training also changes one of torch's switches."""

import outside
import torch


class Engine:
    def steps(self):
        for epoch in range(3):
            yield from self.epoch()
            torch.use_deterministic_algorithms(epoch == 0)

    def epoch(self):
        for batch in torch.utils.data.DataLoader(outside.samples(), 6, shuffle=True):
            outside.step()
            optimizer.zero_grad()
            (outside.error(model, batch) * (1 + torch.are_deterministic_algorithms_enabled())).backward()
            optimizer.step()
        yield

    def run(self):
        self.running = self.steps()
        for _ in enumerate(self.running):
            pass


torch.manual_seed(3)
model = outside.network()
optimizer = torch.optim.SGD(model.parameters(), 0.02)
Engine().run()
outside.result(*model.parameters())
