"""Prints, as JSON, the bytes that a decoding step of Qwen2-VL-2B reads and the bytes a second.

The step's bytes leave out quantisation's scales and a short sequence's KV, so the floor errs on the
strict side.
"""

import argparse
import json
from dataclasses import replace

from bandwidth import BandwidthMeter
from engine_timing import load
from random_checkpoint import DECODER

from mmserve.check.shapes import weights_in_a_step

REPEATS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", default="none", choices=("none", "int8"))
    quantization = parser.parse_args().quantization
    # Only the size of a packed weight is needed, so a small model is enough.
    small = DECODER | {"num_hidden_layers": 1, "vocab_size": 1024}
    model = load("qwen2_vl", small, quantization=quantization).model
    layers, vocab_size = DECODER["num_hidden_layers"], DECODER["vocab_size"]
    config = replace(model.config.decoder, num_layers=layers, vocab_size=vocab_size)
    bandwidth = BandwidthMeter().measure(REPEATS)
    step_bytes = weights_in_a_step(config, 1) * model.decoder.lm_head.matrix.data.itemsize
    print(json.dumps({"step_bytes": step_bytes, "bandwidth": bandwidth}))


if __name__ == "__main__":
    main()
