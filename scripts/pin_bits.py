"""Records tokens and logprobs for every family, drafter and precision, or compares with a record.

Run it before a change that should move no bit, and again after it with the same folder. The first
run also writes the small checkpoints and draft heads there, so both runs read the same weights.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.checkpoints import FAMILIES
from support.pins import DRAFTERS, PRECISIONS, answer_bits, write_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    args = parser.parse_args()
    file = args.folder / "bits.json"
    pinned = json.loads(file.read_text()) if file.exists() else {}
    new, changed = {}, []
    cases = list(itertools.product(args.families, PRECISIONS, DRAFTERS))
    for family, precision, drafter in cases:
        if not (args.folder / family).exists():
            write_model(family, args.folder / family)
        name = f"{family} {precision} {drafter}"
        bits = answer_bits(args.folder / family, precision, drafter)
        if name not in pinned:
            new[name] = bits
        elif bits != pinned[name]:
            changed.append(name)
    file.write_text(json.dumps(pinned | new))
    same = len(cases) - len(new) - len(changed)
    print(f"{len(new)} recorded, {same} the same, {len(changed)} changed")
    if changed:
        sys.exit("\n".join(changed))


if __name__ == "__main__":
    main()
