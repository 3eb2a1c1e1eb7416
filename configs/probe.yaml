# A teacher from a few labels: a linear head on a frozen pretrained backbone.
#   logitcache train -c probe --model hf-hub:facebook/dinov2-small --data few-labels --output teacher
# Measured on photos of clothes: see "Teachers from names or ten labels" in docs/results.md.
# With SigLIP2 at 160 px and ten labels a class on photos of clothes: 94.9% top-1, in a minute on one core (docs/results.md).
train:
  probe: true
