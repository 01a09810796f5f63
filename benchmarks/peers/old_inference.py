"""Under scarabs 0.1.2: the median milliseconds of `inference` on one row, for an untrained DeepFM of the same size."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch

from scarabs.nova.models.ctr_with_deepfm import CtrWithDeepFM, CtrWithDeepFMConfig
from scarabs.task_factory import TaskFactoryWithTabularCtr

folder = Path(sys.argv[1])
os.chdir(folder)
rows, size = json.loads(Path("rows.json").read_text()), json.loads(Path("run/model/config.json").read_text())
features = {}
for name in rows[0]:
    keys = dict.fromkeys([f"{name}_", *(f"{name}_{row[name]}" for row in rows)])
    vocab = {key: at for at, key in enumerate(keys)}
    features[name] = {"target": "Hash2Feature", "name": name, "length": 1, "default": "", "vocab": vocab}
    features[name] |= {"shared_embed_name": None, "embed_size": None}
Path("old").mkdir()
keys = {"features": features, "embedding_dim": size["embedding_size"], "dnn_hidden_units": size["hidden_units"]}
keys |= {"batch_norm": size["batch_norm"], "dropout_rates": size["dropout"]}
Path("old/config.json").write_text(json.dumps(keys))
CtrWithDeepFM(CtrWithDeepFMConfig.from_pretrained("old")).save_pretrained("old")

task = TaskFactoryWithTabularCtr()
task.inference_with_load_model("old", CtrWithDeepFM)
assert [layer.out_features for layer in task.model.modules() if getattr(layer, "out_features", 1) > 1] == size[
    "hidden_units"
]
torch.set_num_threads(int(os.environ["THREADS"]))
times = []
for row in rows:
    began = time.perf_counter()
    task.inference(row)["logits"][0].item()
    times.append(time.perf_counter() - began)
print(1000 * statistics.median(times))
