"""Prints FuxiCTR's training rate and validation AUC, on Parquet files of ids that count from 1."""

import json
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.dataloaders import RankDataLoader
from fuxictr_deepfm import DeepFM

job = json.loads(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    features = FeatureMap("benchmark", folder)
    for name, size in job["sizes"].items():
        features.features[name] = {"type": "categorical", "source": "", "vocab_size": size + 1, "padding_idx": 0}
    features.labels, features.num_fields = ["label"], len(features.features)
    features.set_column_index()
    files = {f"{split}_data": job[split] for split in ("train", "valid")}
    if job["loader"]["data_format"] == "npz":
        for key, file in files.items():
            files[key] = f"{folder}/{key}.npz"
            np.savez(files[key], **{name: column.to_numpy() for name, column in pd.read_parquet(file).items()})
    batches, held = RankDataLoader(features, stage="train", batch_size=4096, shuffle=True, **files, **job["loader"])
    model = DeepFM(features, folder, job)
    model._max_gradient_norm, model._total_steps, model._eval_steps = 10.0, 0, 10**9  # as `fit`, less validation
    model._stop_training, started = False, time.perf_counter()
    for _ in range(job["epochs"]):
        model.train_epoch(batches)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    rate = job["epochs"] * batches.num_samples / (time.perf_counter() - started)
    print(json.dumps([rate, float(model.evaluate(held)["AUC"])]))
