# MaskNet as the BARS benchmark (Zhu et al. 2022) publishes it for Frappe_x1. Give the data on the command line.
task: ctr
seed: 2021
data:
  labels: [label]
model:
  name: masknet
  config:
    embedding_size: 10
    hidden_units: [400, 400, 400]
    blocks: 3
    block_size: 50
    reduction_ratio: 2
    embedding_norm: false
    dropout: 0.1
train:
  epochs: 100
  batch_size: 4096
  learning_rate: 1e-3
  embedding_l2: 0.1
  id_dropout: 0
  schedule: plateau
  early_stopping: 2
