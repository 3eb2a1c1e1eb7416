# A teacher from a few labels: a linear head on a frozen pretrained backbone.
#   logitcache train -c probe --model hf-hub:facebook/dinov2-small --data few-labels --output teacher
# Measured on photos of groceries: see "The default student" in docs/results.md.
train:
  probe: true
