"""Prints deepctr-torch's training rate and validation AUC, on Parquet files of ids that count from 1."""

import json
import os
import sys
import time

import pandas as pd
import torch
from deepctr_torch.inputs import SparseFeat
from deepctr_torch.models import DeepFM
from sklearn.metrics import roc_auc_score

torch.set_num_threads(int(os.environ["THREADS"]))
job = json.loads(sys.argv[1])
rows, held = pd.read_parquet(job["train"]), pd.read_parquet(job["valid"])
columns = [SparseFeat(name, size + 1, embedding_dim=10) for name, size in job["sizes"].items()]
penalty = job["embedding_l2"] * 4096 / 2  # it sums a batch's losses, and does not halve the squares
keys = {"dnn_dropout": job.get("dropout", 0), "dnn_use_bn": job.get("batch_norm", False)}
keys |= {
    "l2_reg_linear": penalty,
    "l2_reg_embedding": penalty,
    "device": "cuda" if torch.cuda.is_available() else "cpu",
}
model = DeepFM(columns, columns, dnn_hidden_units=[400] * 3, **keys)
model.compile("adam", "binary_crossentropy")
started = time.perf_counter()
model.fit(dict(rows.items()), rows[["label"]].to_numpy(), batch_size=4096, epochs=job["epochs"], verbose=0)
rate = job["epochs"] * len(rows) / (time.perf_counter() - started)
print(json.dumps([rate, roc_auc_score(held["label"], model.predict(dict(held.items()), batch_size=4096))]))
