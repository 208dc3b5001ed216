"""Usage: DEVICE STATEMENT... Runs check_op after each statement, and prints what it saw as JSON."""

import json
import sys

import torch

from gridkit.testing import check_op

read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
LEAVES = [(backend, kind) for backend in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")]
OLDER_SWITCHES = [
    lambda: torch.backends.cudnn.allow_tf32,
    lambda: torch.backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
]


def readable_state():
    state = [read(*setting) for setting in [("cuda", "all"), ("mkldnn", "all"), *LEAVES]]
    for switch in OLDER_SWITCHES:
        try:
            state.append(switch())
        except RuntimeError:
            state.append("raises")
    return state


def whole_state():
    """Changing the root shows which settings have a value of their own."""
    root, states = read("generic", "all"), []
    for value in ("none", "ieee", "tf32", root):
        write("generic", "all", value)
        states.append(readable_state())
    return [root, states]


def observe(device):
    inside = set()

    def product(x):
        inside.update(read(*leaf) for leaf in LEAVES)
        return x @ x.T

    def reference(x):
        return (x[:, None] * x).sum(2)

    before = whole_state()
    inputs = (torch.randn(40, 40, device=device),)
    report = check_op(product, inputs, reference, checks="values", isolate=False)
    problems = [r.detail for r in report.results if r.status in ("failed", "unsupported")]
    return {
        "problems": problems,
        "inside": sorted(inside),
        "before": before,
        "after": whole_state(),
    }


if __name__ == "__main__":
    seen = []
    for statement in sys.argv[2:]:
        exec(statement)
        seen.append(observe(sys.argv[1]))
    print(json.dumps(seen))
