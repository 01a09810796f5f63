"""Rows a second of DeepFM on Frappe (embedding 10, 400x3, batch 4096), beside FuxiCTR and deepctr-torch."""

import time
from statistics import median

import torch
from common import BARE, HERE, arguments, data_section, report, run_timed, train

from scarabs.machine import cores
from scarabs.training.hardware import DTYPES, best_precision

EPOCHS = 4
LAYERS = [(100, 400), (400, 400), (400, 400)]


def multiplication_limit(precision: str) -> float:
    """Rows a second if a step were nothing but the three matrix products of each hidden layer."""
    torch.set_num_threads(cores())
    dtype, times = DTYPES.get(precision, torch.float32), []
    shapes = [
        ((4096, size), (units, size), (4096, units), (4096, size), (units, size), (4096, units))
        for size, units in LAYERS
    ]
    layers = [[torch.randn(shape, dtype=dtype) for shape in layer] for layer in shapes]
    for _ in range(30):
        started = time.perf_counter()
        for inputs, weight, gradient, input_gradient, weight_gradient, outputs in layers:
            torch.mm(inputs, weight.T, out=outputs)
            torch.mm(gradient, weight, out=input_gradient)
            torch.mm(gradient.T, inputs, out=weight_gradient)
        times.append(time.perf_counter() - started)
    return 4096 / median(times)


if __name__ == "__main__":
    parser = arguments(__doc__, data=True, peers=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    frappe, precision = options.data / "frappe", best_precision(torch.device("cpu"))
    job = {"data": data_section(frappe), "cluster": {"device": "cpu"}}

    def peer(script: str) -> float:
        return run_timed(options.peers, HERE / "peers" / script, frappe / "train.parquet", EPOCHS)[1]

    def ours(chosen: str) -> float:
        return train(job | {"train": BARE | {"epochs": EPOCHS, "precision": chosen}}).examples_per_second

    rates: dict[str, list[float]] = {}
    for _ in range(options.rounds):  # interleaved, so that a busy minute slows everyone
        measured = {"FuxiCTR": peer("fuxictr_train.py"), "deepctr-torch": peer("deepctr_train.py")}
        measured |= {f"scarabs on Ray, {chosen}": ours(chosen) for chosen in dict.fromkeys(["fp32", precision])}
        measured[f"Matrix products alone, {precision}"] = multiplication_limit(precision)
        for name, rate in measured.items():
            rates.setdefault(name, []).append(rate)
    faster = max(median(rates["FuxiCTR"]), median(rates["deepctr-torch"]))
    rows = [[name, f"{median(found):,.0f}", f"{median(found) / faster:.2f}"] for name, found in rates.items()]
    report(["Trainer", "Rows a second", "Times the faster peer"], rows)
