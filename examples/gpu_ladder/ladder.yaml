# An A/B at four sizes, for one H100. run.py, beside this file, prepares the text and chooses the rates.
output: ladder
seeds: 3
# One of these models cannot fill the GPU. Runs that share it disturb each other's step times, so the
# edit is charged what it costs a 1.4B model on an H100.
jobs: 6
overhead: 1.8%

arms:
  none: {dirgeo-site: none}
  value-full: {dirgeo-site: value-full}
  ramp-out: {dirgeo-site: value-full, dirgeo-ramp-out: [65%, 85%]}

# Each sees about 1.7 tokens a parameter. The rates are guesses, which run.py replaces.
sizes:
  3m: {num-layers: 3, hidden-size: 192, num-attention-heads: 3, ffn-hidden-size: 512, train-iters: 300, eval-interval: 50, lr: 3.0e-3}
  6m: {num-layers: 5, hidden-size: 256, num-attention-heads: 4, ffn-hidden-size: 704, train-iters: 600, eval-interval: 100, lr: 3.0e-3}
  14m: {num-layers: 6, hidden-size: 384, num-attention-heads: 6, ffn-hidden-size: 1024, train-iters: 1380, eval-interval: 230, lr: 3.0e-3}
  30m: {num-layers: 8, hidden-size: 512, num-attention-heads: 8, ffn-hidden-size: 1408, train-iters: 3000, eval-interval: 500, lr: 3.0e-3, save-interval: 500}

# A Llama-style model with QK-norm.
qk-layernorm: true
swiglu: true
normalization: RMSNorm
position-embedding-type: rope
disable-bias-linear: true
attention-dropout: 0
hidden-dropout: 0
bf16: true

seq-length: 512
max-position-embeddings: 512
micro-batch-size: 32
global-batch-size: 32
min-lr: 1.0e-4
lr-decay-style: cosine
lr-warmup-fraction: 0.05
adam-beta2: 0.95
weight-decay: 0.1

tokenizer-type: HuggingFaceTokenizer
tokenizer-model: corpus/tokenizer
train-data-path: corpus/training_text_document
valid-data-path: corpus/validation_text_document
num-workers: 1
eval-iters: 16
log-interval: 10
