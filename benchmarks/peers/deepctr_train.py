"""Prints deepctr-torch's training rate on a Parquet file of ids."""

import os
import sys
import time

import pandas as pd
import torch
from deepctr_torch.inputs import SparseFeat
from deepctr_torch.models import DeepFM

torch.set_num_threads(int(os.environ["THREADS"]))
frame, epochs = pd.read_parquet(sys.argv[1]), int(sys.argv[2])
ids = {name: frame[name].factorize()[0] for name in frame.columns.drop("label")}
columns = [SparseFeat(name, int(found.max()) + 1, embedding_dim=10) for name, found in ids.items()]
model = DeepFM(columns, columns, dnn_hidden_units=[400] * 3, l2_reg_linear=0, l2_reg_embedding=0)
model.compile("adam", "binary_crossentropy")
started = time.perf_counter()
model.fit(ids, frame[["label"]].to_numpy(), batch_size=4096, epochs=epochs, verbose=0)
print(epochs * len(frame) / (time.perf_counter() - started))
