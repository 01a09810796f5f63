# A full fine-tune of a 7B model on eight GPUs under ZeRO-3. It has never been run on GPUs.
# scarabs train jobs/sft_zero3.yaml data.train=s3://BUCKET/chats output_dir=s3://BUCKET/runs/chat
task: sft
data:
  max_length: 4096
  valid_fraction: 0.01
model:
  name: Qwen/Qwen2.5-7B-Instruct
train:
  epochs: 2
  batch_size: 128
  micro_batch_size: 2
  learning_rate: 1e-5
  schedule: cosine
  warmup_steps: 50
  precision: bf16
  gradient_checkpointing: true
  zero_stage: 3
  eval_every: 200
  save_every: 200
cluster:
  workers: 8
  device: gpu
