"""Prints, as JSON, the bytes that a decoding step of Qwen2-VL-2B reads and the bytes a second.

The bandwidth is the best of two plain reads, torch's and our matmul's. The step's bytes leave out
quantisation's scales and a short sequence's KV, so the floor errs on the strict side.
"""

import argparse
import json
from dataclasses import replace

from engine_timing import bandwidth_meter, load
from random_checkpoint import DECODER

from mmserve.check.shapes import weights_in_a_step

READS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", default="none", choices=("none", "int8"))
    quantization = parser.parse_args().quantization
    # Only the LM head is read, so the other layers need not be made.
    model = load("qwen2_vl", DECODER | {"num_hidden_layers": 1}, quantization=quantization).model
    config = replace(model.config.decoder, num_layers=DECODER["num_hidden_layers"])
    bandwidth = bandwidth_meter(model)(READS)
    step_bytes = weights_in_a_step(config, 1) * model.decoder.lm_head.matrix.data.itemsize
    print(json.dumps({"step_bytes": step_bytes, "bandwidth": bandwidth}))


if __name__ == "__main__":
    main()
