"""AUC with no settings on five public sets."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from common import arguments, data_section, report, train

IGNORED = {"frappe": [], "bank_marketing": [], "movielens_100k": ["rating"], "criteo_sample": [], "avazu_sample": []}


def row(name: str, jobs: list[dict[str, object]]) -> list[object]:
    results = [train(job | {"cluster": {"workers": 0}}) for job in jobs]
    split = "test" if "test" in results[0].metrics else "valid"
    aucs, loss = [r.metrics[split]["roc_auc"] for r in results], mean(r.metrics[split]["log_loss"] for r in results)
    return [name, split, ", ".join(f"{auc:.4f}" for auc in aucs), f"{loss:.4f}"]


def rows(data: Path, seeds: int, only: list[str], model: str | None) -> Iterator[list[object]]:
    for name, ignored in IGNORED.items():
        if name not in only:
            continue
        section = data_section(data / name, ignore=ignored)
        yield row(name, [{"data": section, "model": {"name": model}, "seed": 2025 + offset} for offset in range(seeds)])


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(IGNORED), default=list(IGNORED))
    parser.add_argument("--model", help="in place of the default one")
    options = parser.parse_args()
    header = ["Data", "Split", "AUC, by seed", "Mean log loss"]
    report(header, rows(options.data, options.seeds, options.only, options.model))
