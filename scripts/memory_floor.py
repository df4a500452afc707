"""Prints, as JSON, the bytes that a decoding step of Qwen2-VL-2B reads and the bytes a second.

The bandwidth is the best of two plain reads, torch's and our matmul's. The step's bytes leave out
quantisation's scales and a short sequence's KV, so the floor errs on the strict side.
"""

import argparse
import json
from dataclasses import replace

import torch
from engine_timing import load, timed
from random_checkpoint import DECODER

from mmserve.check.shapes import weights_in_a_step
from mmserve.kernels.huge_pages import HugePages

READS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", default="none", choices=("none", "int8"))
    quantization = parser.parse_args().quantization
    # Only the LM head is read, so the other layers need not be made.
    model = load("qwen2_vl", DECODER | {"num_hidden_layers": 1}, quantization=quantization).model
    config = replace(model.config.decoder, num_layers=DECODER["num_hidden_layers"])
    lm_head, row = model.decoder.lm_head, torch.ones(1, config.hidden_size)
    memory = HugePages().empty(2**28, dtype=torch.float32).fill_(1)
    # The two alternate, so that each finds the processor's cache full of the other's bytes.
    reads = [(memory.nbytes, memory.sum), (lm_head.matrix.data.nbytes, lambda: lm_head.logits(row))]
    bandwidth = max(count / timed(read) for count, read in reads * READS)
    step_bytes = weights_in_a_step(config, 1) * lm_head.matrix.data.itemsize
    print(json.dumps({"step_bytes": step_bytes, "bandwidth": bandwidth}))


if __name__ == "__main__":
    main()
