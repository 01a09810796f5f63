# A search for the best DeepFM on Frappe: scarabs tune THIS_FILE data.train=... data.valid=... data.test=...
task: ctr
data:
  labels: [label]
train:
  optimizer: muon
  epochs: 28
  average_weights: 0.2
  id_dropout: 0
tune:
  trials: 4
  scheduler: none # the strongest penalties start slowest, and end best
  space:
    train.embedding_l2: {loguniform: [0.02, 0.06]}
    train.weight_decay: {loguniform: [0.3, 1.2]}
    model.config.embedding_size: {choice: [32, 48]}
    model.config.dropout: {choice: [0.1, 0.2, 0.3]}
