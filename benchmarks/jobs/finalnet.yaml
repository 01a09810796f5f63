# FinalNet as the BARS benchmark (Zhu et al. 2022) publishes it for Frappe_x1. Give the data on the command line.
task: ctr
seed: 2021
data:
  labels: [label]
model:
  name: finalnet
  config:
    embedding_size: 10
    hidden_units: [400, 400]
    second_units: [400]
    field_gate: true
    dropout: 0.1
    batch_norm: true
train:
  epochs: 100
  batch_size: 4096
  learning_rate: 1e-3
  embedding_l2: 0.1
  id_dropout: 0
  schedule: plateau
  early_stopping: 2
