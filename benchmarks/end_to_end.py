"""Seconds from Frappe's raw files to a test AUC of 0.98, as a whole process, beside FuxiCTR.

Each trainer scores the test rows after every epoch, in place of the validation rows, and stops once they reach it.
"""

import json
import sys
import tempfile
from pathlib import Path

ENOUGH = 0.98


def with_scarabs(job: dict) -> None:
    import scarabs
    from scarabs.core.plugins import Run

    @scarabs.register_callback("good_enough")
    class GoodEnough(scarabs.Callback):
        def on_validation(self, run: Run, metrics: dict) -> None:
            if metrics["roc_auc"] >= ENOUGH:
                run.stop()

    with tempfile.TemporaryDirectory() as folder:
        train = job.get("train", {}) | {"callbacks": ["good_enough"], "report": False}
        result = scarabs.train(job | {"task": "ctr", "output_dir": folder, "train": train})
        epochs = Path(folder, "metrics.jsonl").read_text().count("roc_auc")
    print(json.dumps([epochs, result.metrics["valid"]["roc_auc"]]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:  # before the imports below, which a user's process would not make
        sys.exit(with_scarabs(json.loads(sys.argv[2])))
    from common import BARS, BARS_REGULARISERS, CLUSTERS, arguments, report, run_peer, run_timed

    options = arguments(__doc__, data=True, peers=True).parse_args()
    data = {"train": options.data / "frappe/train.parquet", "valid": options.data / "frappe/test.parquet"}
    rates = {key: getattr(BARS.train, key) for key in ("batch_size", "learning_rate", "embedding_l2", "id_dropout")}
    peer = data | BARS_REGULARISERS | {"learning_rate": rates["learning_rate"], "enough": ENOUGH}
    runs = {
        f"FuxiCTR, BARS's settings, {name} loader": run_peer(options.peers, "fuxictr_whole.py", peer | {"best": best})
        for name, best in (("best", True), ("default", False))
    }
    jobs = {f"{name}, no settings": {"cluster": cluster} for name, cluster in CLUSTERS.items()}
    name, cluster = next(iter(CLUSTERS.items()))
    jobs[f"{name}, fp32"] = {"cluster": cluster, "train": {"precision": "fp32"}}
    jobs[f"{name}, BARS's settings"] = {"cluster": cluster, "model": {"config": BARS.model.config}, "train": rates}
    for name, keys in jobs.items():
        job = json.dumps(keys | {"data": data | {"labels": ["label"]}}, default=str)
        runs[name] = run_timed(sys.executable, __file__, "--one", job)
    timed = {name: run for name, run in runs.items() if run}
    first = next(iter(timed.values()))[0]
    rows = (
        [name, f"{seconds:.1f}", f"{seconds / first:.2f}", epochs, f"{auc:.4f}"]
        for name, (seconds, (epochs, auc)) in timed.items()
    )
    report(["Trainer", "Seconds", "Share of the first", "Epochs", "Test AUC"], rows)
