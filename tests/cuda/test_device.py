"""Single facts about a GPU. They need only torch."""

from __future__ import annotations

import unittest
from unittest import mock

import torch

from rngckpt._base import sums, tensors, tree


class Device(unittest.TestCase):
    def test_equal_tensors_on_the_ranks_devices_are_stored_as_equal_bytes(self) -> None:
        encoded = set()
        for index in range(torch.cuda.device_count()):
            with torch.cuda.device(index):
                encoded.add(tree.encode(torch.arange(4, device="cuda")))
                self.assertEqual(tree.decode(min(encoded)).device, torch.device("cuda", index))
        self.assertEqual(len(encoded), 1)
        self.assertIn(b'"cuda"', min(encoded))

    def test_a_capture_is_seen(self) -> None:
        tensor = torch.ones(4, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            tensor += 1
            self.assertTrue(tensors.is_capturing())
            tensors.wait_for_gpu()
        self.assertFalse(tensors.is_capturing())

    def test_an_overwritten_output_is_not_read(self) -> None:
        double = torch.compile(lambda x: 2 * x, mode="reduce-overhead")
        outputs = [double(torch.ones(4, device="cuda")) for _ in range(4)]
        self.assertEqual([tensors.is_dense(each) for each in outputs[-2:]], [False, True])
        self.assertEqual(sums.of_tensors(outputs[-2:-1]), [])

    def test_the_wait_outlasts_what_is_queued(self) -> None:
        torch.ones(1, device="cuda")
        torch.cuda._sleep(10**9)
        self.assertFalse(torch.cuda.current_stream().query())
        tensors.wait_for_gpu()
        self.assertTrue(torch.cuda.current_stream().query())

    def test_a_tensor_is_restored_without_the_allocators_statistics(self) -> None:
        tensor = torch.ones(4, device=f"cuda:{torch.cuda.device_count() - 1}")
        with mock.patch.object(torch.cuda, "max_memory_reserved", side_effect=RuntimeError("not supported")):
            self.assertEqual(tree.decode(tree.encode(tensor)).device, tensor.device)


if __name__ == "__main__":
    unittest.main()
