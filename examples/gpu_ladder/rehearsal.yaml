# Shrinks ladder.yaml for a CPU: run.py WORK --config rehearsal.yaml --characters 2000000
seeds: 2
jobs: 2
sizes:
  a: {num-layers: 1, hidden-size: 16, num-attention-heads: 2, ffn-hidden-size: 32, train-iters: 20, eval-interval: 10}
  b: {num-layers: 1, hidden-size: 24, num-attention-heads: 2, ffn-hidden-size: 48, train-iters: 40, eval-interval: 20}
  c: {num-layers: 2, hidden-size: 32, num-attention-heads: 2, ffn-hidden-size: 64, train-iters: 60, eval-interval: 30}
  d: {num-layers: 2, hidden-size: 48, num-attention-heads: 2, ffn-hidden-size: 96, train-iters: 100, eval-interval: 50, save-interval: 50}
bf16: false
seq-length: 32
micro-batch-size: 4
global-batch-size: 4
num-workers: 0
eval-iters: 8
