import torch
from bandwidth import STREAMS, BandwidthMeter


def test_every_number_of_streams_reads_each_byte_once():
    meter = BandwidthMeter(size=2**20)
    meter.memory.random_(2**40, generator=torch.Generator().manual_seed(0))
    assert meter.memory.nbytes >= 2**20
    assert {meter.read(streams) for streams in STREAMS} == {meter.memory.sum().item()}
